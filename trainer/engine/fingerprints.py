"""Fingerprints: values that compare equal for as long as an object has not changed.

They serve code that is not traced, such as `make_data`. A fingerprint covers containers, arrays,
and the globals and attributes that a function names. It reaches through the trainer's own modules
and one module further, where it leaves private names alone, since those may be a library's caches.
"""

import argparse
import dataclasses
import functools
import inspect
import numbers
import os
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
_DEEPEST = 64
_RECORDS = (types.SimpleNamespace, argparse.Namespace)
_CONTAINERS = (dict, list, tuple, set, frozenset, ConfigDict)


class _Identity:
    """Equal for the very same object. It does not keep an array that the user has let go."""

    def __init__(self, thing: object) -> None:
        try:
            self._get: Any = weakref.ref(thing)
        except TypeError:
            self._get = lambda: thing

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Identity):
            return NotImplemented
        return self._get() is not None and self._get() is other._get()


@dataclasses.dataclass
class Fingerprinter:
    """Takes fingerprints. By default it looks only into containers and arrays.

    Attributes:
        home: The names of the modules in which it follows functions and objects.
        skipped: Objects whose insides do not matter. A config's sections are such too.
        owner: The trainer's class. Of its members, only the plain values that code names count.
    """

    home: Collection[str] = ()
    skipped: Collection[object] = ()
    owner: type = object

    def __call__(self, value: object) -> Any:
        # By id. Each object is held, so that no other can take its address meanwhile.
        self._seen = {id(x): x for x in (*self.skipped, *self.owner.__mro__)}
        try:
            return self._visit(value, None, 0)
        finally:
            del self._seen

    def _visit(self, value: Any, abroad: str | None, depth: int) -> Any:
        """`abroad` is the module, other than those of `home`, in which the value was found."""
        if value is ANY:
            return ANY
        if value is None or isinstance(value, numbers.Number | str | bytes | os.PathLike):
            return type(value), (value if value == value else "nan")
        if isinstance(value, types.MethodType):  # Made anew each time that it is looked up.
            return [self._visit(x, abroad, depth) for x in (value.__func__, value.__self__)]
        if id(value) in self._seen:
            return "seen"
        self._seen[id(value)] = value
        if isinstance(value, np.ndarray) and value.nbytes <= _MOST_BYTES and value.dtype != object:
            return value.shape, value.dtype, google_crc32c.value(value.tobytes())
        if depth == _DEEPEST or isinstance(value, Section | jax.Array | np.ndarray):
            return _Identity(value)
        if isinstance(value, _CONTAINERS):
            if len(value) > _MOST_ITEMS:
                return _Identity(value), len(value)
            items = value.items() if isinstance(value, dict | ConfigDict) else enumerate(value)
            return type(value), [(key, self._visit(x, abroad, depth + 1)) for key, x in items]
        found = self._parts(value, abroad) if self.home else ()
        return _Identity(value), [self._visit(part, where, depth + 1) for part, where in found]

    def _parts(self, thing: Any, abroad: str | None) -> Iterator[tuple[Any, str | None]]:
        """What is inside a function, a class or an object, each with the module it is in."""
        if isinstance(thing, functools.partial):
            yield from ((x, abroad) for x in (thing.func, thing.args, thing.keywords))
        elif isinstance(thing, property):
            yield thing.fget, abroad
        elif isinstance(thing, _RECORDS) or dataclasses.is_dataclass(type(thing)):
            yield _attributes(thing), abroad
        if isinstance(thing, types.ModuleType):
            return  # A function that uses it gives the members that it names.
        if isinstance(thing, staticmethod | classmethod):
            yield thing.__func__, abroad
        elif callable(thing):  # What a decorator has wrapped is part of the code that it is in.
            yield inspect.getattr_static(thing, "__wrapped__", None), abroad
        is_code = isinstance(thing, types.FunctionType | type)
        module = thing.__module__ if is_code else type(thing).__module__
        where = None if module in self.home else module
        if where and abroad and (where != abroad or not is_code):
            return
        if isinstance(thing, types.FunctionType):
            yield from self._named_by(thing, where)
        elif isinstance(thing, type):
            members = unpatched(thing).items()
            yield {name: x for name, x in members if name[:1] != "_" or callable(x)}, where
            yield thing.__bases__, where
        else:
            own = _attributes(thing).items()
            yield {name: x for name, x in own if name[:1] != "_" or not where}, where
            yield type(thing), abroad

    def _named_by(
        self, function: types.FunctionType, where: str | None
    ) -> Iterator[tuple[Any, str | None]]:
        """The globals and the closure of a function, and the members that it names of those."""
        names = sorted(_names(function.__code__))

        def named(space: Mapping[str, Any], is_home: bool) -> list[Any]:
            # One that has been deleted, to free its memory, is no change.
            return [
                x if is_home or name[:1] != "_" or callable(x) else ANY
                for name, x in ((name, space.get(name, ANY)) for name in names)
            ]

        cells = (cell for cell in function.__closure__ or () if cell != types.CellType())
        values = [*named(function.__globals__, not where), *(x.cell_contents for x in cells)]
        defaults = function.__code__, function.__defaults__, function.__kwdefaults__
        yield from ((value, where) for value in (*defaults, *values))
        for cls in self.owner.__mro__:
            yield [ANY if callable(x) else x for x in named(vars(cls), True)], where
        # Of a module, or of a base class that is called by its name, only these members count.
        kinds = (x for x in values if isinstance(x, types.ModuleType | type))
        owners = [x for x in kinds if isinstance(x, types.ModuleType) or x in self.owner.__mro__]
        for owner in owners if not where else ():
            members = named(
                unpatched(owner), owner.__name__ in self.home or isinstance(owner, type)
            )
            owners += [x for x in members if isinstance(x, types.ModuleType) and x not in owners]
            yield members, None


def _names(code: types.CodeType) -> set[str]:
    """The names of the globals and attributes in a function, its lambdas and comprehensions."""
    inner = (_names(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return set(code.co_names).union(*inner)


def _attributes(thing: object) -> dict[str, Any]:
    """An object's own attributes, in its `__dict__` or its slots. No property is run."""
    members = (pair for cls in type(thing).__mro__ for pair in vars(cls).items())
    slots = [n for n, x in members if inspect.ismemberdescriptor(x) and not n.startswith("__")]
    own = object.__getattribute__(thing, "__dict__") if type(thing).__dictoffset__ else {}
    return {**own, **{name: getattr(thing, name, None) for name in slots}}
