"""Low-rank adapters on a model's linear layers.

An adapter is two parameters beside the layer's kernel. It joins in at the layer's `dot_general`, so
it takes the layer's dtype and comes before its bias, and the kernel needs no gradient.

qwix is not used: it needs example inputs for each method that is to have adapters, leaves them out
of any other call, and fails on a `Stack`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from meshfit.errors import UsageError
from meshfit.model import policy as policies

DOWN, UP = "lora_a", "lora_b"


@dataclasses.dataclass(frozen=True)
class Matrix:
    """A kernel's axes: any that stack layers, then these."""

    inputs: int
    outputs: int

    def split(self, axes: tuple[Any, ...]) -> tuple[tuple[Any, ...], ...]:
        first, second = -self.inputs - self.outputs, -self.outputs
        return axes[:first], axes[first:second], axes[second:]


def new_adapter(kernel: nnx.Variable, matrix: Matrix, rank: int, key: jax.Array) -> dict[str, Any]:
    """Drawn as `peft` draws one, and split over devices as the kernel is."""
    shape = kernel.get_value().shape
    layers, inputs, outputs = matrix.split(shape)
    dtype, bound = jnp.promote_types(kernel.get_value().dtype, "float32"), math.prod(inputs) ** -0.5
    down = jax.random.uniform(key, (*layers, *inputs, rank), jnp.float32, -bound, bound)
    arrays = {DOWN: down.astype(dtype), UP: jnp.zeros((*layers, rank, *outputs), dtype)}
    metadata: dict[str, Any] = {DOWN: {}, UP: {}}
    if names := kernel.get_metadata().get("out_sharding"):
        names = tuple(getattr(names, "spec", names))
        layers, inputs, outputs = matrix.split((None,) * (len(shape) - len(names)) + names)
        metadata[DOWN]["out_sharding"] = (*layers, *inputs, None)[-len(names) - 1 + len(outputs) :]
        metadata[UP]["out_sharding"] = (*layers, None, *outputs)[-len(names) - 1 + len(inputs) :]
    with nnx.use_eager_sharding(False):
        return {name: nnx.Param(array, **metadata[name]) for name, array in arrays.items()}


def run_adapted(layer: Any, adapter: Any, scale: float, run: Callable[[], Any]) -> Any:
    """Calls `run`, during which the matmul of `layer` gains the pair of arrays in `adapter`."""
    plain, calls = layer.dot_general or jax.lax.dot_general, []

    def dot_general(x: jax.Array, kernel: jax.Array, numbers: Any, **options: Any) -> jax.Array:
        calls.append(numbers)
        result = plain(x, kernel, numbers, **options)
        down, up = (array.astype(x.dtype) for array in adapter)
        precision = options.get("precision")
        narrow = jax.lax.dot_general(x, down, numbers, precision)
        return result + jnp.tensordot(narrow * scale, up, 1, precision=precision)

    with policies.overridden(layer, {"dot_general": dot_general}):
        result = run()
    if not calls:
        raise UsageError(
            f"lora: {type(layer).__name__} multiplies by its kernel in a way of its own, which an "
            "adapter cannot join. Leave those layers out of lora.targets."
        )
    return result


@functools.cache
def adapted_class(cls: Any) -> type:
    """A subclass of the same name, so that adapters work outside a trainer too."""

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        adapter = getattr(self, DOWN)[...], getattr(self, UP)[...]
        run = functools.partial(cls.__call__, self, *args, **kwargs)
        return run_adapted(self, adapter, self.lora_scale, run)

    return type(cls)(cls.__name__, (cls,), {"__call__": call, "__module__": __name__})
