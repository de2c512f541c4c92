"""Lets a model constrain its own activations, by axis names that were meant for another mesh."""

import contextlib
import contextvars
import types
from collections.abc import Iterator
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from meshfit.model.patches import patched
from meshfit.model.site import Site
from meshfit.strategies.rules import Rules, mesh_axes
from meshfit.trees import PyTree

CONSTRAIN: Any = jax.lax.with_sharding_constraint
# A copy, which keeps JAX's own code while `CONSTRAIN` has ours.
_ORIGINAL = types.FunctionType(CONSTRAIN.__code__, CONSTRAIN.__globals__, CONSTRAIN.__name__)
_active: contextvars.ContextVar[tuple[Site, Rules] | None] = contextvars.ContextVar(
    "constraints", default=None
)


@contextlib.contextmanager
def translated(site: Site, rules: Rules = ()) -> Iterator[None]:
    """Around a trace in which `with_sharding_constraint` takes bare axis names to mean `site`'s."""
    token = _active.set((site, rules))
    try:
        with _redirected():
            yield
    finally:
        _active.reset(token)


@contextlib.contextmanager
def _redirected() -> Iterator[None]:
    """Makes JAX's function call ours. JAX has no hook for the names, and the function may have
    been imported under any name, so it is its code that is replaced."""

    def redirect(x: PyTree, shardings: PyTree, *, to: Any) -> PyTree:
        return to(x, shardings)

    with (
        patched(CONSTRAIN, "__kwdefaults__", lambda: {"to": _constrain}),
        patched(CONSTRAIN, "__code__", lambda: redirect.__code__),
    ):
        yield


def _constrain(x: PyTree, shardings: PyTree) -> PyTree:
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
    tensor = site.axes.tensor
    ours = {"data": (site.batch_axes, site.shards), "tensor": (tensor.name, tensor.width)}
    entries: list[Any] = []
    for entry, meaning, size in zip(wanted, mesh_axes(tuple(wanted), rules), shape, strict=False):
        axes, width = ours[meaning] if meaning else (None, 1)
        if axes and size % width == 0:
            entries.append(axes)
        else:
            entries.append(None if entry is None else PartitionSpec.UNCONSTRAINED)
    return PartitionSpec(*entries)
