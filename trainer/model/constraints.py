"""Maps the axis names in a model's own `with_sharding_constraint` calls onto meshfit's mesh."""

import contextlib
import contextvars
import types
from collections.abc import Iterator
from typing import Any

import jax
from jax.sharding import PartitionSpec, Sharding

from meshfit.model.patches import patched, set_to
from meshfit.model.site import Site
from meshfit.strategies.rules import Rules, mesh_axes
from meshfit.trees import PyTree

CONSTRAIN: Any = jax.lax.with_sharding_constraint
# A copy, which keeps JAX's own code while `CONSTRAIN` has ours.
_ORIGINAL = types.FunctionType(CONSTRAIN.__code__, CONSTRAIN.__globals__, CONSTRAIN.__name__)
_active = contextvars.ContextVar[tuple[Site, Rules] | None]("constraints", default=None)


@contextlib.contextmanager
def translated(site: Site, rules: Rules = ()) -> Iterator[None]:
    """In the `with` block, the names in a bare `PartitionSpec` refer to the mesh of `site`.

    JAX has no hook for this, and the user may have imported its function under any name, so the
    function's code object is replaced. That relies on its being a plain Python function.
    """

    def redirect(x: PyTree, shardings: PyTree, *, to: types.FunctionType) -> PyTree:
        return to(x, shardings)

    with (
        set_to(_active, (site, rules)),
        patched(CONSTRAIN, "__kwdefaults__", lambda: {"to": _constrain}),
        patched(CONSTRAIN, "__code__", lambda: redirect.__code__),
    ):
        yield


def _constrain(x: PyTree, shardings: PyTree) -> PyTree:
    site, rules = _active.get() or (None, ())
    # Inside the user's own shard_map or mesh, the names are theirs to define.
    if site is None or (site.mesh and not jax.sharding.get_abstract_mesh().empty):
        return _ORIGINAL(x, shardings)

    def each(wanted: PartitionSpec | Sharding | None, tree: PyTree) -> PyTree:
        if not isinstance(wanted, PartitionSpec):
            return tree if wanted is None else _ORIGINAL(tree, wanted)
        if site.mesh is None:  # One device's rows, or no devices at all.
            return tree
        return jax.tree.map(lambda a: site.constrain(a, *_axes(wanted, a.shape, site, rules)), tree)

    return jax.tree.map(each, shardings, x, is_leaf=lambda s: s is None or type(s) is PartitionSpec)


def _axes(spec: PartitionSpec, shape: tuple[int, ...], site: Site, rules: Rules) -> Iterator[Any]:
    """`spec` in our mesh axes. An unknown name, or a size that does not divide, is left free."""
    ours = {"data": (site.batch_axes, site.shards), "tensor": site.axes.tensor}
    for entry, meaning, size in zip(spec, mesh_axes(tuple(spec), rules), shape, strict=False):
        axes, width = ours[meaning] if meaning else (None, 1)
        free = None if entry is None else PartitionSpec.UNCONSTRAINED
        yield axes if axes and size % width == 0 else free
