"""The source has floors: imports go down or sideways, and never in a circle."""

import ast
import graphlib

import pytest
from support import ROOT

FLOORS = [
    ["trees", "units", "console", "errors", "store", "configs"],
    ["model", "metrics", "cluster", "strategies"],
    ["step", "data", "checkpoints", "weights", "layers"],
    ["planning", "diagnosis", "reporting", "pretrained", "export", "analysis", "debugging"],
    ["engine"],
    ["loop"],
    ["trainer", "callbacks", "__init__"],
    ["cli", "__main__"],
]
FLOOR = {room: number for number, rooms in enumerate(FLOORS) for room in rooms}
FOLDERS = {"trainer": "meshfit", "configs": "meshfit.configs", "strategies": "meshfit.strategies"}
TREES = {
    ".".join([package, *file.relative_to(ROOT / folder).with_suffix("").parts]): ast.parse(
        file.read_text("utf-8")
    )
    for folder, package in FOLDERS.items()
    for file in (ROOT / folder).rglob("*.py")
}


def file_of(name):
    """The module that a dotted name is, or is a member of."""
    return next((n for n in (name, f"{name}.__init__") if n in TREES), None) or file_of(
        name.rpartition(".")[0]
    )


def imported(tree):
    """Imports for types and inside functions count too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (prefix + alias.name for alias in node.names)
            yield from (name for name in names if name.split(".")[0] == "meshfit")


IMPORTS = {module: set(map(file_of, imported(tree))) for module, tree in TREES.items()}


def room(module):
    return module.split(".")[1]


def test_nothing_imports_from_a_floor_above():
    pairs = [(module, other) for module, others in IMPORTS.items() for other in others]
    assert len(pairs) > 100
    assert [pair for pair in pairs if FLOOR[room(pair[0])] < FLOOR[room(pair[1])]] == []


@pytest.mark.parametrize("node", [str, room], ids=["files", "folders"])
def test_there_is_no_circle(node):
    sorter = graphlib.TopologicalSorter()
    for module, others in IMPORTS.items():
        sorter.add(node(module), *(set(map(node, others)) - {node(module)}))
    assert len(list(sorter.static_order())) >= len(FLOOR)  # It raises at a circle.


def test_few_modules_are_loose():
    assert len(list((ROOT / "trainer").glob("*.py"))) <= 9


def borrowed(module):
    nodes = list(ast.walk(TREES[module]))
    attributes = [n for n in nodes if isinstance(n, ast.Attribute)]
    own = {n.attr for n in attributes if isinstance(n.ctx, ast.Store)}
    own |= {n.name for n in nodes if isinstance(n, ast.FunctionDef)}
    own |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    public = {"_exit", "_asdict", "_fields", "_replace"}  # In `os` and named tuples.
    used = {n.attr for n in attributes} | {n.rpartition(".")[2] for n in imported(TREES[module])}
    return {name for name in used - own - public if name[0] == "_" and name[1] != "_"}


def test_a_name_with_an_underscore_belongs_to_its_module():
    assert {module: names for module in TREES if (names := borrowed(module))} == {}
