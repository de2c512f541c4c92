"""What meshfit does around each module call, so that models need no edits.

NNX and Linen have their own ways to intercept a call. Both end up in `Policy.call`.
"""

import collections
import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx

BATCH_NORMS = (nnx.BatchNorm, nn.BatchNorm)
_MATMULS = (
    *(nnx.Linear, nnx.LinearGeneral, nnx.Conv, nnx.ConvTranspose, nnx.Einsum, nnx.LoRA),
    *(nn.Dense, nn.DenseGeneral, nn.Conv, nn.ConvTranspose, nn.ConvLocal, nn.Einsum),
    *(nnx.MultiHeadAttention, nn.MultiHeadDotProductAttention),
)


def _keeps_matmuls(primitive: Any, *args: Any, **params: Any) -> bool:
    # A matmul with batch axes is one of activations, such as attention's scores.
    is_layer = jax.checkpoint_policies.dots_with_no_batch_dims_saveable(primitive, *args, **params)
    return is_layer or primitive is jax.lax.conv_general_dilated_p


REMAT_POLICIES = {None: None, "matmuls": _keeps_matmuls}

active: contextvars.ContextVar["Policy | None"] = contextvars.ContextVar("policy", default=None)


@dataclasses.dataclass
class Policy:
    """Lasts for one trace of the user's code."""

    # The axis that batch statistics are averaged over, when code sees one device's rows.
    axis_name: str | None = None
    bfloat16: bool = False
    # Hand float32 on from every layer, for models whose loops cannot change dtype midway.
    widen_layers: bool = False
    # The names of the classes to rematerialise.
    remat: frozenset[str] = frozenset()
    # Says which of their results they keep, as `jax.checkpoint` takes it.
    remat_policy: Callable[..., bool] | None = None
    # Asks for an activation to stay split by rows.
    pin: Callable[[jax.Array], jax.Array] | None = None
    # Intercept every module even with nothing to do, so that `calls` is complete.
    watch: bool = False

    # (class name, depth) for each call that was intercepted.
    calls: collections.Counter[tuple[str, int]] = dataclasses.field(
        default_factory=collections.Counter
    )
    rematerialised: set[str] = dataclasses.field(default_factory=set)
    _depth: int = 0

    @property
    def touches_every_module(self) -> bool:
        return bool(self.bfloat16 or self.remat or self.pin or self.watch)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        token = active.set(self)
        try:
            with nnx.use_eager_sharding(False):
                yield
        finally:
            active.reset(token)

    def wants_remat(self, module: Any, method: str) -> bool:
        names = self.remat.intersection(cls.__name__ for cls in type(module).__mro__)
        if method != "__call__" or not names:
            return False
        self.rematerialised |= names
        return True

    def call(self, module: Any, method: str, run: Callable[[], Any]) -> Any:
        attributes = self._attributes(module, method)
        if method == "__call__":
            self.calls[type(module).__name__, self._depth] += 1
        self._depth += 1
        try:
            with overridden(module, attributes):
                result = run()
        finally:
            self._depth -= 1
        # What leaves the model goes into the loss, whose softmax and sums need float32.
        if self.bfloat16 and (self._depth == 0 or (self.widen_layers and "dtype" in attributes)):
            result = _map_arrays(_widen, result)
        return _map_arrays(self.pin, result) if self.pin else result

    def _attributes(self, module: Any, method: str) -> dict[str, Any]:
        if isinstance(module, BATCH_NORMS) and not _is_bound(module.axis_name):
            return {"axis_name": self.axis_name}
        if self.bfloat16 and isinstance(module, _MATMULS) and module.dtype is None:
            return {"dtype": jnp.bfloat16}
        # Lookups stay float32: their gradient is a long sum, which bfloat16 cuts off at 256.
        if self.bfloat16 and isinstance(module, nnx.Embed | nn.Embed) and method == "attend":
            return {"dtype": jnp.bfloat16}
        return {}


@contextlib.contextmanager
def overridden(module: Any, attributes: Mapping[str, Any]) -> Iterator[None]:
    """Sets attributes for one call, past the immutability of Linen modules."""
    before = {name: getattr(module, name) for name in attributes}
    vars(module).update(attributes)
    try:
        yield
    finally:
        vars(module).update(before)


def _is_bound(axis_name: Any) -> bool:
    """False for None, and for a name left over from the user's own pmap loop."""
    try:
        return axis_name is not None and bool(jax.lax.axis_size(axis_name))
    except NameError:
        return False


def _widen(array: jax.Array) -> jax.Array:
    return array.astype(jnp.float32) if array.dtype == jnp.bfloat16 else array


def _map_arrays(function: Callable[[jax.Array], jax.Array], tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree, lambda x: isinstance(x, nnx.Pytree | nnx.Variable))
    mapped = [function(x) if isinstance(x, jax.Array) else x for x in leaves]
    unchanged = all(a is b for a, b in zip(leaves, mapped, strict=True))
    return tree if unchanged else jax.tree.unflatten(structure, mapped)
