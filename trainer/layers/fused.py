"""JAX's fused attention kernels, behind one signature. `kernels.py` says which takes what.

All take one device's arrays, with the axes (row, position, head, depth).
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import zero_from_primal
from jax.extend.core import jaxpr_as_fun

from meshfit.layers import blockwise
from meshfit.layers.blockwise import Pattern
from meshfit.trees import PyTree

Kernel = Callable[[Array, Array, Array, Array | None, Pattern], Array]
# cuDNN takes a mask as a bias of length² for each row: at this length, 512 MiB.
LONGEST_MASK = 2**14
# What a score loses between two segments. float16 holds its square root, at any usual scale.
_PENALTY = 2.0**16


def cudnn(q: Array, k: Array, v: Array, segments: Array | None, pattern: Pattern) -> Array:
    """Its public interface has no segments, so they become a mask, or else further depth."""
    (length, _, depth), window, mask = q.shape[1:], pattern.window, None
    if segments is not None and length > LONGEST_MASK:
        q, k = _with_segment_codes(q, k, segments, pattern.scale)
    elif segments is not None:
        q, k, v, ids = _padded((q, k, v), segments, 2, pattern)  # A bias needs an even length.
        mask = ids[:, None, :, None] == ids[:, None, None]
        if window:  # Before 9.10, cuDNN has no window beside a bias.
            mask, window = jnp.triu(mask, 1 - window), None
    deep = q.shape[3] + -q.shape[3] % 8
    q, k, v = (jnp.pad(x, [(0, 0)] * 3 + [(0, deep - x.shape[3])]) for x in (q, k, v))
    out = jax.nn.dot_product_attention(
        q,
        k,
        v,
        mask=mask,
        scale=pattern.scale,
        is_causal=pattern.causal,
        local_window_size=(window - 1, 0) if window else None,
        implementation="cudnn",
    )
    return out[:, :length, :, :depth]


def code_depth(length: int) -> int:
    """The depth that `_with_segment_codes` adds."""
    return 3 * math.ceil(math.log(length + 1, 3))


def _with_segment_codes(q: Array, k: Array, segments: Array, scale: float) -> tuple[Array, Array]:
    """Adds depth whose product is exactly 0 within a segment, and far below 0 between two.

    A key gets each base-3 digit of its segment's rank, one-hot, and a query the other two values.
    """
    ranks = jax.vmap(lambda row: jnp.searchsorted(jnp.sort(row), row))(segments)
    digits = ranks[..., None] // 3 ** jnp.arange(code_depth(q.shape[1]) // 3) % 3
    code = jax.nn.one_hot(digits, 3, dtype=q.dtype).reshape(*segments.shape, 1, -1)
    size = math.sqrt(_PENALTY / scale)

    def joined(x: Array, more: Array) -> Array:
        return jnp.concatenate([x, jnp.repeat(size * more, x.shape[2], 2)], 3)

    return joined(q, code - 1), joined(k, code)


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


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 5))
def run(
    kernel: Kernel, q: Array, k: Array, v: Array, segments: Array | None, pattern: Pattern
) -> Array:
    """Runs a fused kernel. It has one derivative, so any further one is `blockwise.attend`'s."""
    with _precision_for(q):
        return kernel(q, k, v, segments, pattern)


def _forward(
    kernel: Kernel, q: Array, k: Array, v: Array, segments: Array | None, pattern: Pattern
) -> PyTree:
    qkv = q, k, v

    def vjp(kernel: Kernel, qkv: PyTree, segments: Array | None) -> PyTree:
        with _precision_for(q):
            return jax.vjp(lambda q, k, v: kernel(q, k, v, segments, pattern), *qkv)

    # Traced once, so that the residuals always come in one order.
    traced, shapes = jax.make_jaxpr(vjp, static_argnums=0, return_shape=True)(kernel, qkv, segments)

    @jax.custom_jvp
    def forward(qkv: PyTree, segments: Array | None) -> list[Array]:
        return jaxpr_as_fun(traced)(*jax.tree.leaves((qkv, segments)))

    @forward.defjvp
    def _(given: PyTree, tangents: PyTree) -> PyTree:
        plain = jax.jvp(lambda x: vjp(blockwise.attend, x, given[1])[0], given[:1], tangents[:1])
        out, *residuals = forward(*given)
        # The backward pass takes its own derivative from q, k and v, not from these residuals.
        return [out, *residuals], [plain[1], *map(zero_from_primal, residuals)]

    # A scan's gradient would drop the custom derivative, but for the checkpoint around it.
    results = jax.checkpoint(forward, prevent_cse=False)(qkv, segments)
    out, pull_back = jax.tree.unflatten(jax.tree.structure(shapes), results)
    return out, (pull_back, qkv, segments)


def _backward(_: Kernel, pattern: Pattern, residuals: PyTree, cotangent: Array) -> PyTree:
    @jax.custom_jvp
    def backward(d_out: Array, pull_back: PyTree, qkv: PyTree, segments: Array | None) -> PyTree:
        with _precision_for(d_out):
            return pull_back(d_out)

    @backward.defjvp
    def derivative(given: PyTree, tangents: PyTree) -> PyTree:
        def plain(d_out: Array, qkv: PyTree) -> PyTree:
            attend = functools.partial(blockwise.attend, segments=given[3], pattern=pattern)
            return jax.vjp(attend, *qkv)[1](d_out)

        return jax.jvp(plain, given[::2], tangents[::2])

    return *backward(cotangent, *residuals), None


run.defvjp(_forward, _backward)


def _precision_for(array: Array) -> contextlib.AbstractContextManager[object]:
    """A TPU rejects 16-bit matmuls at a higher precision, which would add nothing to them."""
    is_narrow = array.dtype.itemsize == 2
    return jax.default_matmul_precision("default") if is_narrow else contextlib.nullcontext()
