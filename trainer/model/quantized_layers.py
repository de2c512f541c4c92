"""Layers whose kernels are quantised: each is widened for its matmul, and then dropped.

Whatever reads a kernel gets its values. Its layer also widens it again in the backward pass, which
would otherwise keep every layer's widened kernel until then.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx

from meshfit.model import policy as policies
from meshfit.model import site as sites
from meshfit.model.interception import rematerialised
from meshfit.model.lora import Matrix
from meshfit.model.patches import unpatched
from meshfit.model.policy import Module, overridden
from meshfit.model.quantization import Encoding, Quantized, quantize_kernel
from meshfit.trees import PyTree

_FLAX_LAYERS = (nnx.Linear, nnx.LinearGeneral, nn.Dense, nn.DenseGeneral)


class QuantizedParam(nnx.Param):
    """A parameter that holds a `Quantized` kernel, and reads as the kernel's values."""

    def get_value(self, *, index: Any = ...) -> jax.Array:
        values = self.get_raw_value().unbox()
        return values if index is ... else values[index]

    def set_value(self, value: Any, *, index: Any = ...) -> None:
        if not isinstance(value, Quantized):
            self.get_raw_value().replace_boxed(value)
        self.set_raw_value(value)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.get_raw_value().shape

    def __getattr__(self, name: str) -> Any:
        if name in ("ndim", "size"):
            return len(self.shape) if name == "ndim" else math.prod(self.shape)
        is_an_arrays = name != "dtype" and name[0] != "_" and hasattr(jax.Array, name)
        return getattr(self.get_value(), name) if is_an_arrays else super().__getattr__(name)


def can_quantize(kernel: nnx.Variable) -> bool:
    """Whether a kernel is an array of real 16-bit or wider floats, which is read as it is held."""
    value = kernel.get_raw_value()
    if type(kernel).get_value is not nnx.Param.get_value or kernel.has_metadata("on_get_value"):
        return False
    is_float = hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.floating)
    return is_float and value.dtype.itemsize > 1 and value.size > 0


def quantize(kernel: nnx.Variable, matrix: Matrix, format: str) -> None:
    """Quantises a parameter in place, so that all that refers to it still does."""
    value = jnp.asarray(kernel.get_value())
    _, inputs, outputs = matrix.split(value.shape)
    kernel.set_raw_value(quantize_kernel(value, Encoding(format, inputs, outputs, value.dtype)))
    object.__setattr__(kernel, "__class__", _param_class(kernel.__class__))


@functools.cache
def _param_class(cls: Any) -> type:
    """`QuantizedParam`, as a subclass of `cls` too, so that the user's filters still match it."""
    return (
        QuantizedParam if cls is nnx.Param else type(cls)(cls.__name__, (QuantizedParam, cls), {})
    )


def has_flaxs_call(cls: type) -> bool:
    """Whether a layer's `__call__` is Flax's own, which gives its kernel to `dot_general`."""
    return next(base for base in cls.__mro__ if "__call__" in unpatched(base)) in _FLAX_LAYERS


@functools.cache
def widening_class(cls: Any) -> type:
    """A subclass of an NNX layer, with its name, whose calls are under `widening`."""

    def call(self: Any, *args: Any, **kwargs: Any) -> jax.Array:
        with widening(self, self.kernel.get_raw_value()):
            return cls.__call__(self, *args, **kwargs)

    return type(cls)(cls.__name__, (cls,), {"__call__": call, "__module__": __name__})


@functools.cache
def checkpointed_class(cls: Any) -> type:
    """A subclass, with its name, of an NNX layer that multiplies by its kernels in its own way.

    Its calls keep their matmuls' results for the backward pass, and compute the rest again.
    """
    if vars(cls).get("__module__") == __name__:  # For another of the layer's kernels.
        return cls

    def call(self: Any, *args: Any, **kwargs: Any) -> PyTree:
        method = cls.__call__
        if policies.active.get():
            method = rematerialised(method, jax.checkpoint_policies.dots_saveable)
        return method(self, *args, **kwargs)

    return type(cls)(cls.__name__, (cls,), {"__call__": call, "__module__": __name__})


def widening(layer: Module, kernel: object) -> contextlib.AbstractContextManager[None]:
    """In the `with` block, the matmul of `layer` keeps only its quantised kernel for the gradient.

    The layer must pass `has_flaxs_call`.
    """
    flax_layer: Any = layer
    is_plain = flax_layer.dot_general in (None, jax.lax.dot_general)
    if not (isinstance(kernel, Quantized) and is_plain) or sites.current.value == sites.SKETCH:
        return contextlib.nullcontext()
    promote, is_linen = flax_layer.promote_dtype, isinstance(layer, nn.Module)

    # The layer has widened the kernel too. Nothing reads that, so the compiler drops it.
    def dot_general(x: jax.Array, wide: jax.Array, numbers: tuple, **options: Any) -> jax.Array:
        dtype, wide_dtype, site = flax_layer.dtype, wide.dtype, sites.current.value

        def multiply(x: jax.Array, kernel: Quantized) -> jax.Array:
            arrays = x, _gathered(kernel, site).unbox(), None
            promoted = promote(*arrays, dtype=dtype) if is_linen else promote(arrays, dtype=dtype)
            return jax.lax.dot_general(x, promoted[1].astype(wide_dtype), numbers, **options)

        return _widening_twice(multiply, x, kernel)

    return overridden(layer, {"dot_general": dot_general})


def _widening_twice(
    multiply: Callable[[jax.Array, Quantized], jax.Array], x: jax.Array, kernel: Quantized
) -> jax.Array:
    """`multiply(x, kernel)`, which is linear in `x`, with a derivative that widens anew."""

    def forward(x: jax.Array, kernel: Quantized) -> jax.Array:
        # Tied to `x`, the widening cannot be moved out of a loop, or ahead of earlier layers.
        x, kernel = jax.lax.optimization_barrier((x, kernel))
        return multiply(x, jax.lax.stop_gradient(kernel))

    def derivative(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
        return forward(*primals), jax.checkpoint(multiply)(tangents[0], primals[1])

    function = jax.custom_jvp(forward)
    function.defjvp(derivative)
    return function(x, kernel)


def _gathered(kernel: Quantized, site: sites.Site | None) -> Quantized:
    """Has FSDP all-gather the codes, and not the widened kernel, if nothing else may split it."""
    if not (site and site.mesh and site.is_global):
        return kernel
    known = *site.batch_axes, site.axes.sequence.name, site.axes.stages.name
    is_whole = all(name in known or width == 1 for name, width in site.mesh.shape.items())
    return site.constrain(kernel) if is_whole else kernel
