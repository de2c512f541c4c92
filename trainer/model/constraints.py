"""Lets a model constrain its own activations, by axis names that were meant for another mesh."""

import contextlib
import contextvars
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from meshfit.model.patches import patched
from meshfit.model.site import Site
from meshfit.strategies.rules import Rules, mesh_axes

_ORIGINAL = jax.lax.with_sharding_constraint
_active: contextvars.ContextVar[tuple[Site, Rules] | None] = contextvars.ContextVar(
    "constraints", default=None
)


@contextlib.contextmanager
def translated(site: Site, rules: Rules = (), classes: Iterable[type] = ()) -> Iterator[None]:
    """JAX would look each name up in a mesh, and has no hook for that."""
    token = _active.set((site, rules))
    try:
        with patched(jax.lax, _ORIGINAL.__name__, lambda: _constrain), imported_by(*classes):
            yield
    finally:
        _active.reset(token)


@contextlib.contextmanager
def imported_by(*classes: type) -> Iterator[None]:
    """Reaches the function where the files of these classes have imported it by name."""
    with contextlib.ExitStack() as stack:
        for file in filter(None, {sys.modules.get(cls.__module__) for cls in classes}):
            for name in [n for n, x in vars(file).items() if x is _ORIGINAL or x is _constrain]:
                stack.enter_context(patched(file, name, lambda: _constrain))
        yield


def _constrain(x: Any, shardings: Any) -> Any:
    # Inside the user's own shard_map or mesh, the names are theirs to define.
    if (active := _active.get()) is None or _is_users_mesh(active[0]):
        return _ORIGINAL(x, shardings)
    site, rules = active

    def one(wanted: Any, array: jax.Array) -> jax.Array:
        if not isinstance(wanted, PartitionSpec):
            return array if wanted is None else _ORIGINAL(array, wanted)
        if site.mesh is None:  # One device's rows, or no devices at all.
            return array
        return _ORIGINAL(array, NamedSharding(site.mesh, _spec(wanted, array.shape, site, rules)))

    def each(wanted: Any, tree: Any) -> Any:
        return jax.tree.map(lambda array: one(wanted, array), tree)

    return jax.tree.map(each, shardings, x, is_leaf=lambda s: s is None or type(s) is PartitionSpec)


def _is_users_mesh(site: Site) -> bool:
    return site.mesh is not None and not jax.sharding.get_abstract_mesh().empty


def _spec(wanted: PartitionSpec, shape: tuple[int, ...], site: Site, rules: Rules) -> PartitionSpec:
    """An axis whose name means nothing here, or that does not divide, is left to the compiler."""
    assert site.mesh
    ours = {"data": site.batch_axes, "tensor": ("tensor",) if site.width("tensor") > 1 else ()}
    entries: list[Any] = []
    for entry, meaning, size in zip(wanted, mesh_axes(tuple(wanted), rules), shape, strict=False):
        axes = ours[meaning] if meaning else ()
        if axes and size % site.width(*axes) == 0:
            entries.append(axes)
        else:
            entries.append(None if entry is None else PartitionSpec.UNCONSTRAINED)
    return PartitionSpec(*entries)
