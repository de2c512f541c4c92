"""Values that are equal for as long as nothing within reach of an object has changed."""

import argparse
import dis
import functools
import inspect
import numbers
import os
import sys
import sysconfig
import types
import weakref
from collections.abc import Collection, Iterator, Mapping
from typing import Any
from unittest.mock import ANY

import google_crc32c
import jax
import numpy as np
from ml_collections import ConfigDict

from meshfit.configs.defaults import Section
from meshfit.model.patches import unpatched

# Past these limits, only a replacement counts as a change: looking inside would take too long.
_MOST_ITEMS = 10_000
_MOST_BYTES = 16 * 2**20
_DEEPEST = 24
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class _Same:
    """Equal for the very same object. It does not keep an array that the user has let go."""

    def __init__(self, thing: Any) -> None:
        self._address = id(thing)
        try:
            self._get: Any = weakref.ref(thing)
        except TypeError:
            self._get = lambda: thing  # Held, so that no other can take its address.

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Same):
            return NotImplemented
        return self._address == other._address and self._get() is other._get()


def of_value(value: Any) -> Any:
    """Looks into containers and arrays. Any other object is only itself."""
    return _Walk((), (), follows_code=False).visit(value, 0)


def of_everything(value: Any, known: Collection[int], classes: Collection[type]) -> Any:
    """Also looks into the user's own objects and functions, and at the globals that those name.

    `known` has the ids of objects to pass over. So are a config's sections, whose reads are noted,
    and the trainer's `classes`, but for the plain values in them that a function names.
    """
    return _Walk({*known, *map(id, classes)}, classes, follows_code=True).visit(value, 0)


class _Walk:
    def __init__(
        self, known: Collection[int], classes: Collection[type], follows_code: bool
    ) -> None:
        self._known, self._classes, self._follows_code = known, classes, follows_code
        self._seen: dict[int, Any] = {}

    def visit(self, value: Any, depth: int) -> Any:
        if value is ANY:
            return ANY
        if value is None or isinstance(value, numbers.Number | str | bytes | os.PathLike):
            return type(value), (value if value == value else "nan")
        if id(value) in self._known:
            return id(value)
        if id(value) in self._seen:
            return "seen"
        self._seen[id(value)] = value
        if isinstance(value, np.ndarray):
            if value.nbytes > _MOST_BYTES or value.dtype.hasobject:
                return _Same(value)
            return value.shape, value.dtype, google_crc32c.value(value.tobytes())
        if isinstance(value, types.MethodType):  # Made anew each time that it is looked up.
            return [self.visit(part, depth) for part in (value.__func__, value.__self__)]
        is_container = isinstance(value, dict | list | tuple | set | frozenset | ConfigDict)
        if depth == _DEEPEST or isinstance(value, Section | jax.Array):
            return _Same(value)
        if is_container and len(value) > _MOST_ITEMS:
            return id(value), len(value)
        if is_container:
            items = value.items() if isinstance(value, dict | ConfigDict) else enumerate(value)
            return type(value), [(key, self.visit(item, depth + 1)) for key, item in items]
        parts = _parts(value, self._classes) if self._follows_code else ()
        return _Same(value), [self.visit(part, depth + 1) for part in parts]


def _parts(thing: Any, classes: Collection[type]) -> Iterator[Any]:
    if isinstance(thing, types.FunctionType):
        yield from _named_by(thing, classes)
    elif isinstance(thing, functools.partial):
        yield from (thing.func, thing.args, thing.keywords)
    elif isinstance(thing, property):
        yield thing.fget
    elif isinstance(thing, type):
        if _is_the_users(thing):
            # Python and libraries keep caches on a class, under names with an underscore.
            members = unpatched(thing).items()
            yield from (x for name, x in members if name[0] != "_" or callable(x))
            yield thing.__bases__
    elif isinstance(thing, types.ModuleType):
        return  # A function that uses a module of the user's yields the members that it names.
    elif _is_the_users(type(thing)) or isinstance(
        thing, types.SimpleNamespace | argparse.Namespace
    ):
        yield from (type(thing), getattr(thing, "__dict__", None))
        slots = (x for cls in type(thing).__mro__ for x in vars(cls).items())
        yield from (
            getattr(thing, n, None)
            for n, x in slots
            if inspect.ismemberdescriptor(x) and n[:2] != "__"
        )
    elif isinstance(thing, Mapping | staticmethod | classmethod) or callable(thing):
        yield getattr(thing, "__wrapped__", None)
    if not isinstance(thing, type) and jax.tree_util.is_tree_node(type(thing)):
        yield jax.tree.leaves(thing)


def _named_by(function: types.FunctionType, classes: Collection[type]) -> Iterator[Any]:
    yield getattr(function, "__wrapped__", None)
    if not _is_the_users(function):
        return
    global_names, names = map(sorted, _names(function.__code__))
    file = sys.modules.get(function.__module__)
    scope = unpatched(file) if file and vars(file) is function.__globals__ else function.__globals__
    # One that has been deleted, to free its memory, is no change.
    values = [scope.get(name, ANY) for name in global_names]
    for cell in function.__closure__ or ():
        if cell != types.CellType():  # It is empty until its variable is assigned.
            values.append(cell.cell_contents)
    yield from (function.__code__, function.__defaults__, function.__kwdefaults__, *values)
    # Modules and the trainer's own classes are not looked into, but for the members that are named.
    owners: list[Any] = [
        x for x in values if isinstance(x, types.ModuleType) and _is_users_module(x)
    ]
    owners += [c for x in values if isinstance(x, type) for c in x.__mro__ if _is_the_users(c)]
    for members in map(unpatched, owners):
        yield from (members[name] for name in names if name in members)
    for members in map(unpatched, filter(_is_the_users, classes)):
        yield from (members[n] for n in names if n in members and not callable(members[n]))


@functools.lru_cache(maxsize=4096)
def _names(code: types.CodeType) -> tuple[set[str], set[str]]:
    """The globals that it loads, and every name that it has, attributes included."""
    loads = ("LOAD_GLOBAL", "LOAD_NAME")
    own = {step.argval for step in dis.get_instructions(code) if step.opname in loads}
    inner = [_names(c) for c in code.co_consts if isinstance(c, types.CodeType)]
    return own.union(*(x[0] for x in inner)), set(code.co_names).union(*(x[1] for x in inner))


def _is_the_users(definition: Any) -> bool:
    module = sys.modules.get(definition.__module__)
    return module is None or _is_users_module(module)


def _is_users_module(module: types.ModuleType) -> bool:
    if module.__name__ == "__main__":
        return True
    file = getattr(module, "__file__", None)
    is_ours = module.__name__.partition(".")[0] == "meshfit"
    return bool(file) and not is_ours and not str(file).startswith(_LIBRARIES)
