"""Imports point one way: configs, then strategies, then the trainer, then its command line."""

import ast

import pytest
from support import ROOT

LAYERS = ["configs", "strategies", "trainer", "cli"]


def layer(module):
    second = [*module.split("."), ""][1]
    return LAYERS.index(second if second in LAYERS else "trainer")


def imports(file):
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", ["configs", "strategies", "trainer"])
def test_no_layer_imports_one_above_it(folder):
    files = [file for file in (ROOT / folder).rglob("*.py") if file.name != "__main__.py"]
    upward = [
        (file.name, module)
        for file in files
        for module in imports(file)
        if module.split(".")[0] == "meshfit"
        and layer(module) > LAYERS.index("cli" if file.parent.name == "cli" else folder)
    ]
    assert files and not upward
