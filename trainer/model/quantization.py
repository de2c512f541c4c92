"""The formats of `config.quantize`: a kernel as small integer codes, and a scale for each block.

A block is 64 consecutive inputs of one output, and its scale is its largest magnitude. For NF4
those are the blocks, levels and nibble order of bitsandbytes, which keeps a kernel transposed.
The arithmetic works on NumPy's arrays and on JAX's, and gives the same bits for both.

qwix's arrays are not used: they cannot be made on the host, a slice at a time.
"""

import dataclasses
import functools
import math
from typing import Any, NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from flax.core import meta

from meshfit.errors import UsageError

Array = TypeVar("Array", np.ndarray, jax.Array)
BLOCK = 64
CODES, SCALES = "codes", "scales"  # The two arrays of a kernel, whose paths go on from its own.
# Quantiles of a normal distribution, from QLoRA (Dettmers et al., 2023).
_NF4_LEVELS = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    np.float32,
)
_CODE_DTYPES = {"int8": np.dtype(np.int8), "nf4": np.dtype(np.uint8)}


@dataclasses.dataclass(frozen=True)
class Encoding:
    """How one kernel is stored. Any axes before its `inputs` and `outputs` stack layers.

    The codes and the scales have as many axes as the kernel, so that its sharding annotation and
    rules apply to them. Several input axes are merged into the first, and the others have size 1.
    """

    format: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    dtype: np.dtype  # Of the kernel.

    @property
    def axis(self) -> int:
        """The first input axis, counted from the end."""
        return -len(self.inputs) - len(self.outputs)

    @property
    def code_dtype(self) -> np.dtype:
        return _CODE_DTYPES[self.format]

    def inputs_per_row(self, part: str) -> int:
        """How many inputs share one element of the codes, or of the scales."""
        return BLOCK if part == SCALES else 2 if self.format == "nf4" else 1

    def shape_of(self, part: str, layers: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the codes, or of the scales."""
        rows = -(-math.prod(self.inputs) // self.inputs_per_row(part))
        return *layers, rows, *[1] * (len(self.inputs) - 1), *self.outputs

    def encode(self, values: Array) -> tuple[Array, Array]:
        """The codes and scales of `values`, whose inputs are merged and begin with a block."""
        xp, count = values.__array_namespace__(), values.shape[self.axis]
        blocks = self._grouped(values.astype(np.float32), BLOCK)
        scales = abs(blocks).max(self.axis, keepdims=True)
        ratios = blocks * (1 / xp.maximum(scales, np.finfo(np.float32).tiny))
        if self.format == "int8":
            codes = self._merged(xp.round(ratios * 127).astype(np.int8), count)
        else:
            bounds = (_NF4_LEVELS[:-1] + _NF4_LEVELS[1:]) / 2
            nibbles = sum((ratios > bound).astype(np.uint8) for bound in bounds)
            pairs = self._grouped(self._merged(nibbles, count), 2)
            first, second = xp.moveaxis(pairs, self.axis, 0)
            codes = first * 16 + second
        return codes, scales.squeeze(self.axis)

    def decode(self, codes: Array, scales: Array, count: int) -> Array:
        """The float32 values of the first `count` inputs, still merged."""
        xp = codes.__array_namespace__()
        if self.format == "int8":
            ratios = codes.astype(np.float32) * np.float32(1 / 127)
        else:
            shifts = np.array([4, 0], np.uint8).reshape(2, *[1] * (-self.axis - 1))
            ratios = _nf4_levels(self._merged(xp.expand_dims(codes, self.axis) >> shifts, count))
        return ratios * self._first(xp.repeat(scales, BLOCK, self.axis), count)

    def with_merged_inputs(self, kernel: Array) -> Array:
        """A kernel, or a slice of one, with all of its inputs on the first input axis."""
        layers, outputs = kernel.shape[: self.axis], kernel.shape[-len(self.outputs) :]
        return kernel.reshape(*layers, -1, *[1] * (len(self.inputs) - 1), *outputs)

    def _grouped(self, array: Any, size: int) -> Any:
        """Splits the input axis into groups of `size`, after padding it with zeros."""
        if extra := -array.shape[self.axis] % size:
            widths = [(0, 0)] * array.ndim
            widths[self.axis] = 0, extra
            array = array.__array_namespace__().pad(array, widths)
        return array.reshape(*array.shape[: self.axis], -1, size, *array.shape[self.axis + 1 :])

    def _merged(self, groups: Any, count: int) -> Any:
        """Undoes `_grouped`, for `count` inputs."""
        shape = *groups.shape[: self.axis - 1], -1, *groups.shape[self.axis + 1 :]
        return self._first(groups.reshape(shape), count)

    def _first(self, array: Any, count: int) -> Any:
        return array[(..., slice(count), *[slice(None)] * (-self.axis - 1))]


def _nf4_levels(nibbles: Array) -> Array:
    """The level for the low four bits of each element, chosen a bit at a time, with no gather."""
    # `where` would broadcast each level, and JAX would hold those arrays throughout a scan.
    odd = (nibbles & 1).astype(np.float32)
    levels = [low * (1 - odd) + high * odd for low, high in _NF4_LEVELS.reshape(-1, 2)]
    for bit in (2, 4, 8):
        is_set, pairs = (nibbles & bit) != 0, zip(levels[::2], levels[1::2], strict=True)
        levels = [nibbles.__array_namespace__().where(is_set, high, low) for low, high in pairs]
    return levels[0]


def format_of(code_dtype: object) -> str | None:
    """The format whose codes have this dtype, if any."""
    return next((name for name, dtype in _CODE_DTYPES.items() if dtype == code_dtype), None)


class Quantized(struct.PyTreeNode, meta.AxisMetadata):
    """A quantised kernel, as a pytree. To Linen it is a box, which `Module.param` opens."""

    codes: jax.Array
    scales: jax.Array
    encoding: Encoding = struct.field(pytree_node=False)

    @property
    def shape(self) -> tuple[int, ...]:
        encoding = self.encoding
        return *self.codes.shape[: encoding.axis], *encoding.inputs, *encoding.outputs

    @property
    def dtype(self) -> np.dtype:
        return self.encoding.dtype

    def unbox(self) -> jax.Array:
        """The kernel's values."""
        encoding = self.encoding
        expected = encoding.shape_of(CODES, self.codes.shape[: encoding.axis])
        found = self.codes.shape, self.codes.dtype, self.scales.dtype
        if found != (expected, encoding.code_dtype, np.float32):
            raise UsageError(
                f"quantize={encoding.format!r}: the codes or scales of a kernel were cast or cut, "
                "as by jax.tree.map over the model's state. Leave them as they are, and read the "
                "values with layer.kernel[...]."
            )
        return widen_kernel(self)

    def replace_boxed(self, val: object) -> NoReturn:
        raise UsageError(
            f"quantize={self.encoding.format!r}: a quantised kernel cannot be assigned. Take its "
            "layer out of freeze, or name it in lora.train, or unset quantize."
        )

    def add_axis(self, index: int, params: dict[Any, Any]) -> "Quantized":
        return self

    def remove_axis(self, index: int, params: dict[Any, Any]) -> "Quantized":
        return self


# These two functions are jitted so that a trace shows each as one call, under its name.
QUANTIZE_CALL, WIDEN_CALL = "quantize_kernel", "widen_kernel"


@functools.partial(jax.jit, static_argnums=1)
def quantize_kernel(kernel: jax.Array, encoding: Encoding) -> Quantized:
    """Quantises a kernel on its devices."""
    # Or else XLA may skip the rounding of a kernel that is drawn in 16 bits.
    kernel = jax.lax.optimization_barrier(kernel)
    return Quantized(*encoding.encode(encoding.with_merged_inputs(kernel)), encoding)


@jax.jit
def widen_kernel(kernel: Quantized) -> jax.Array:
    """The values of a quantised kernel, in its own shape and dtype."""
    values = kernel.encoding.decode(kernel.codes, kernel.scales, math.prod(kernel.encoding.inputs))
    if kernel.dtype == jnp.bfloat16:  # XLA may skip a cast to 16 bits and back.
        values = jax.lax.reduce_precision(values, exponent_bits=8, mantissa_bits=7)
    return values.reshape(kernel.shape).astype(kernel.dtype)
