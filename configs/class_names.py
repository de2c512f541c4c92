"""Qualified names, `module:Class`, for classes and functions."""

import enum
import importlib
import operator
import sys
from pathlib import Path
from typing import Any

from meshfit.errors import UsageError


def _script_name() -> str:
    return Path(getattr(sys.modules["__main__"], "__file__", None) or "__main__").stem


def name_of(thing: object) -> str | None:
    """The "module:Name" of a class, function or enum member. None for anything else."""
    if isinstance(thing, enum.Enum):
        return f"{name_of(type(thing))}.{thing.name}"
    module = getattr(thing, "__module__", None)
    name = getattr(thing, "__qualname__", None)
    if not (callable(thing) and module and name):
        return None
    # A script's classes keep their names whether it is run or imported.
    return f"{_script_name() if module == '__main__' else module}:{name}"


def resolve(name: str, key: str) -> Any:
    """Imports the object that `name` stands for. An error names the config key `key`."""
    module_name, colon, attributes = name.partition(":")
    if not (colon and module_name and attributes) or module_name.startswith("."):
        raise UsageError(f"{key}={name!r} is not of the form 'module:Class'.")
    if module_name == _script_name() and module_name not in sys.modules:
        module_name = "__main__"
    try:
        # Not pkgutil.resolve_name, which refuses the module of a file such as train-gpt.py.
        return operator.attrgetter(attributes)(importlib.import_module(module_name))
    except (ImportError, AttributeError) as error:
        raise UsageError(
            f"{key}={name!r} cannot be imported: {error}. "
            "Check the name, and that its folder is the current one or on PYTHONPATH."
        ) from None
