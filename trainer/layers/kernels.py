"""JAX's fused attention kernels, behind one signature, and the inputs that each supports.

All take one device's arrays, with the axes (row, position, head, depth).
"""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from meshfit.layers import blockwise
from meshfit.layers.blockwise import Pattern
from meshfit.trees import PyTree

Kernel = Callable[[Array, Array, Array, Array | None, Pattern], Array]
TRITON_KERNEL = "jax.experimental.pallas.ops.gpu.attention"  # jax 0.12 has dropped it.
_HALVES = (jnp.bfloat16, jnp.float16)
# Padding to a kernel's smallest block would cost more than fusing saves.
_SHORTEST = 128


def choose(
    device: jax.Device, q: Array, k: Array, segments: Array | None, pattern: Pattern
) -> Kernel:
    """The fastest kernel that can take these arrays on `device`."""
    if device.platform == "tpu":
        return for_tpu(q, k)
    # Neither cuDNN's kernel nor Triton runs on a card older than Ampere.
    if not device.device_kind.startswith("NVIDIA") or float(device.compute_capability) < 8:
        return blockwise.attend
    length, depth = q.shape[1], q.shape[3]
    suits_cudnn = q.dtype in _HALVES and depth <= 128 and depth % 8 == 0 and segments is None
    # cuDNN is asked for its plan while compiling, so the card has to be there.
    if suits_cudnn and length == k.shape[1] >= _SHORTEST and device in jax.devices():
        return cudnn
    return for_cuda(q, k, pattern)


def for_cuda(q: Array, k: Array, pattern: Pattern) -> Kernel:
    fits = q.dtype in (*_HALVES, jnp.float32) and 16 <= q.shape[3] <= 128 and not pattern.window
    is_there = fits and importlib.util.find_spec(TRITON_KERNEL)
    return triton if is_there and q.shape[1] == k.shape[1] >= _SHORTEST else blockwise.attend


def for_tpu(q: Array, k: Array) -> Kernel:
    fits = q.dtype in (jnp.bfloat16, jnp.float32) and q.shape[3] in (64, 128, 256)
    return splash if fits and q.shape[1] == k.shape[1] >= _SHORTEST else blockwise.attend


def cudnn(q: Array, k: Array, v: Array, segments: Array | None, pattern: Pattern) -> Array:
    window = (pattern.window - 1, 0) if pattern.window else None
    fused = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
    return fused(q, k, v, scale=pattern.scale, is_causal=pattern.causal, local_window_size=window)


def triton(
    q: Array, k: Array, v: Array, segments: Array | None, pattern: Pattern, interpret: bool = False
) -> Array:
    from jax.experimental.pallas.ops.gpu import attention as pallas

    length, heads, depth = q.shape[1:]
    # Small enough for the 99 KiB of shared memory that an A10 or an L4 gives a block.
    block = 64 if depth * q.dtype.itemsize <= 256 else 32
    sizes = pallas.BlockSizes(2 * block, block, block // 2, block, block, block // 2)
    k, v = (jnp.repeat(x, heads // x.shape[2], 2) for x in (k, v))
    q, k, v, segments = _padded((q, k, v), segments, 2 * block, pattern)
    out = pallas.mha(q, k, v, segments, pattern.scale, pattern.causal, sizes, interpret=interpret)
    return out[:, :length]


def splash(
    q: Array, k: Array, v: Array, segments: Array | None, pattern: Pattern, interpret: bool = False
) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as pallas

    length, heads = q.shape[1:3]
    q, k, v, segments = _padded((q, k, v), segments, 128, pattern)
    shape = (q.shape[1], k.shape[1])
    block = next(size for size in (512, 256, 128) if shape[0] % size == 0)
    mask: Any = pallas.CausalMask(shape) if pattern.causal else pallas.FullMask(shape)
    if pattern.window:
        mask = pallas.LocalMask(shape, (pattern.window - 1, 0), 0)
    kernel = pallas.make_splash_mha_single_device(
        pallas.MultiHeadMask([mask] * heads),
        block_sizes=pallas.BlockSizes(block, block, block, block, block, block, block, block),
        interpret=interpret,
    )
    ids = None if segments is None else pallas.SegmentIds(segments, segments)
    q = (q.astype(jnp.float32) * pattern.scale).astype(q.dtype)
    out = jax.vmap(kernel)(q.swapaxes(1, 2), k.swapaxes(1, 2), v.swapaxes(1, 2), ids)
    return out.swapaxes(1, 2)[:, :length]


def _padded(qkv: tuple[Array, ...], segments: Array | None, block: int, pattern: Pattern) -> PyTree:
    """Pads q, k, v and `segments` to whole blocks, with positions that no real query sees."""
    rows, length = qkv[0].shape[:2]
    extra = ((0, 0), (0, -length % block))
    if segments is None and length % block and not pattern.causal:
        segments = jnp.zeros((rows, length), jnp.int32)
    if segments is not None:
        segments = jnp.pad(segments, extra, constant_values=jnp.iinfo(jnp.int32).min)
    return *(jnp.pad(x, (*extra, (0, 0), (0, 0))) for x in qkv), segments
