"""Low-rank adapters (LoRA) on a model's linear layers.

An adapter is two parameters beside the layer's kernel. It joins in at the layer's `dot_general`, so
it takes the layer's dtype and comes before its bias, and the kernel needs no gradient.

qwix is not used: it needs example inputs for each method that is to have adapters, leaves them out
of any other call, and fails on a `Stack`.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from meshfit.errors import UsageError
from meshfit.model.policy import Kwargs, Module, overridden
from meshfit.model.spec import annotation_of

T = TypeVar("T")
DOWN, UP = "lora_a", "lora_b"
Adapter = dict[str, nnx.Param]  # Under those two names.
# The named scope of an adapted layer's own use of its kernel.
ADAPTED = "meshfit_adapted"


class Settings(NamedTuple):
    scale: float
    dropout: float  # The rate, on an adapter's input.


@dataclasses.dataclass(frozen=True)
class Matrix:
    """How many of a kernel's last axes are inputs and outputs. Any before them stack layers."""

    inputs: int
    outputs: int

    def split(self, axes: tuple[T, ...]) -> tuple[tuple[T, ...], ...]:
        """Splits a kernel's shape or annotation into its layer, input and output axes."""
        first, second = -self.inputs - self.outputs, -self.outputs
        return axes[:first], axes[first:second], axes[second:]


def new_adapter(kernel: nnx.Variable, matrix: Matrix, rank: int, key: jax.Array) -> Adapter:
    """An adapter for `kernel`, initialised as in `peft`, and sharded as the kernel is."""
    shape = kernel.get_value().shape
    layers, inputs, outputs = matrix.split(shape)
    dtype, bound = jnp.promote_types(kernel.get_value().dtype, "float32"), math.prod(inputs) ** -0.5
    down = jax.random.uniform(key, (*layers, *inputs, rank), jnp.float32, -bound, bound)
    arrays = {DOWN: down.astype(dtype), UP: jnp.zeros((*layers, rank, *outputs), dtype)}
    metadata: dict[str, Kwargs] = {DOWN: {}, UP: {}}
    if names := annotation_of(kernel):
        layers, inputs, outputs = matrix.split((None,) * (len(shape) - len(names)) + names)
        metadata[DOWN]["out_sharding"] = (*layers, *inputs, None)[-len(names) - 1 + len(outputs) :]
        metadata[UP]["out_sharding"] = (*layers, None, *outputs)[-len(names) - 1 + len(inputs) :]
    with nnx.use_eager_sharding(False):
        return {name: nnx.Param(array, **metadata[name]) for name, array in arrays.items()}


@contextlib.contextmanager
def adapted(
    layer: Module,
    down: jax.Array,
    up: jax.Array,
    scale: float,
    drop: Callable[[jax.Array], jax.Array] | None,
) -> Iterator[None]:
    """In the `with` block, the matmul of `layer` gains `scale * drop(x) @ down @ up`."""
    plain, calls = getattr(layer, "dot_general", None) or jax.lax.dot_general, []

    def dot_general(x: jax.Array, kernel: jax.Array, numbers: tuple, **options: Any) -> jax.Array:
        calls.append(numbers)
        with jax.named_scope(ADAPTED):
            result, precision = plain(x, kernel, numbers, **options), options.get("precision")
        a, b = down.astype(x.dtype), up.astype(x.dtype)
        narrow = jax.lax.dot_general(drop(x) if drop else x, a, numbers, precision)
        return result + jnp.tensordot(narrow * scale, b, 1, precision=precision)

    with overridden(layer, {"dot_general": dot_general}):
        yield
    if not calls:
        raise UsageError(
            f"lora: {type(layer).__name__} multiplies by its kernel in a way of its own, which an "
            "adapter cannot join. Leave those layers out of lora.targets."
        )


@functools.cache
def adapted_class(cls: Any) -> type:
    """A subclass of an NNX layer, with its name, that applies the adapter outside a trainer too."""

    def call(self: Any, *args: Any, **kwargs: Any) -> jax.Array:
        down, up = getattr(self, DOWN)[...], getattr(self, UP)[...]
        with adapted(self, down, up, self.lora_scale, vars(self).get("lora_dropout")):
            return cls.__call__(self, *args, **kwargs)

    return type(cls)(cls.__name__, (cls,), {"__call__": call, "__module__": __name__})
