"""Attention in plain XLA, a block of queries at a time, so that memory is linear in the length.

block  consecutive queries, of all the heads that share a key head
band   consecutive blocks that read equally many keys, and so can share a loop
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from meshfit.trees import PyTree

_Ids: TypeAlias = Array | None  # The segment of each position.


@dataclasses.dataclass(frozen=True)
class Pattern:
    """The static part of a call of `attention`, which every kernel takes."""

    causal: bool
    window: int | None  # Only with `causal`, and shorter than the keys.
    scale: float


_BLOCK = 128
# Each band skips the keys after its end, but is compiled on its own. Eight skip 7/16 of the work.
_BANDS = 8


def attend(q: Array, k: Array, v: Array, segments: _Ids, pattern: Pattern) -> Array:
    """The kernel for any input and any platform. The axes are (row, position, head, depth)."""
    (rows, length, _, depth), groups = q.shape, k.shape[2]
    count = -(-length // _BLOCK)
    size = -(-length // count)
    padding = ((0, 0), (0, count * size - length))
    blocks = jnp.pad(q, (*padding, (0, 0), (0, 0))).reshape(rows, count, size, groups, -1, depth)
    # The axes are (block, row, key head, query head × query, depth), so no matmul transposes.
    blocks = blocks.transpose(1, 0, 3, 4, 2, 5)
    if segments is not None:
        segments = jnp.pad(segments, padding, mode="edge")
    merged = blocks.reshape(count, rows, groups, -1, depth)
    out = _attend(merged, k.swapaxes(1, 2), v.swapaxes(1, 2), segments, pattern, size)
    out = out.reshape(blocks.shape).transpose(1, 0, 4, 2, 3, 5)
    return out.reshape(rows, count * size, *q.shape[2:])[:, :length]


class _Band(NamedTuple):
    blocks: slice
    size: int  # Positions in a block.
    span: int  # Keys that a block reads.
    pattern: Pattern

    @property
    def starts(self) -> np.ndarray:
        return np.arange(self.blocks.start, self.blocks.stop, dtype=np.int32) * self.size

    def first_key(self, start: Array, keys: int) -> Array | int:
        if self.pattern.window is None:
            return 0
        return jnp.clip(start + self.size - self.span, 0, keys - self.span)

    def read(self, array: Array, first: Array | int, axis: int = 2) -> Array:
        return jax.lax.dynamic_slice_in_dim(array, first, self.span, axis)

    def scores(self, q: Array, k: Array, segments: _Ids, start: Array, first: Array | int) -> Array:
        """The masked scores of the block of queries at `start`, against the keys from `first`."""
        scores = self.pattern.scale * _matmul("qd,...kd->...qk", q, k)
        heads = q.shape[2] // self.size
        behind = start + jnp.tile(jnp.arange(self.size), heads)[:, None]
        behind -= first + jnp.arange(self.span)
        seen = jnp.ones((), bool)
        if self.pattern.causal:
            seen &= behind >= 0
        if self.pattern.window:
            seen &= behind < self.pattern.window
        if segments is not None:
            own = jnp.tile(jax.lax.dynamic_slice_in_dim(segments, start, self.size, 1), heads)
            seen &= own[:, None, :, None] == self.read(segments, first, 1)[:, None, None]
        # Finite, since a padding query may see nothing.
        return jnp.where(seen, scores, -1e30)


def _bands(count: int, size: int, keys: int, pattern: Pattern) -> Iterator[_Band]:
    if pattern.window:
        yield _Band(slice(0, count), size, min(keys, size + pattern.window - 1), pattern)
        return
    each = -(-count // _BANDS) if pattern.causal else count
    for first in range(0, count, each):
        end = min(first + each, count)
        span = min(keys, end * size) if pattern.causal else keys
        yield _Band(slice(first, end), size, span, pattern)


def _matmul(axes: str, a: Array, b: Array) -> Array:
    wide = jnp.promote_types(a.dtype, jnp.float32)
    return jnp.einsum(f"...{axes}", a, b, preferred_element_type=wide)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _attend(q: Array, k: Array, v: Array, segments: _Ids, pattern: Pattern, size: int) -> Array:
    return _forward(q, k, v, segments, pattern, size)[0]


def _forward(q: Array, k: Array, v: Array, segments: _Ids, pattern: Pattern, size: int) -> PyTree:
    def block(band: _Band, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        queries, start = inputs
        first = band.first_key(start, k.shape[2])
        scores = band.scores(queries, band.read(k, first), segments, start, first)
        top = jax.lax.stop_gradient(scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - top)
        total = weights.sum(-1, keepdims=True)
        out = _matmul("qk,...kd->...qd", weights.astype(v.dtype), band.read(v, first)) / total
        return out.astype(v.dtype), (top + jnp.log(total))[..., 0]

    results = [
        jax.lax.map(functools.partial(block, band), (q[band.blocks], band.starts))
        for band in _bands(len(q), size, k.shape[2], pattern)
    ]
    out, log_totals = map(jnp.concatenate, zip(*results, strict=True))
    return out, (q, k, v, segments, out, log_totals)


def _backward(pattern: Pattern, size: int, residuals: PyTree, d_out: Array) -> PyTree:
    # Without the barrier, XLA would keep the forward pass's scores instead of recomputing them.
    (q, k, v, segments, out, log_totals), d_out = jax.lax.optimization_barrier((residuals, d_out))
    wide = log_totals.dtype
    means = (out.astype(wide) * d_out.astype(wide)).sum(-1)

    def block(band: _Band, sums: tuple[Array, Array], inputs: tuple[Array, ...]) -> PyTree:
        (d_k, d_v), (queries, cotangent, log_total, mean, start) = sums, inputs
        first = band.first_key(start, k.shape[2])
        keys = band.read(k, first)
        weights = jnp.exp(band.scores(queries, keys, segments, start, first) - log_total[..., None])
        d_weights = _matmul("qd,...kd->...qk", cotangent, band.read(v, first))
        d_scores = (pattern.scale * weights * (d_weights - mean[..., None])).astype(q.dtype)

        # The sums have the keys last, so that it is the small operand that is transposed.
        def add(total: Array, small: Array, large: Array) -> Array:
            added = band.read(total, first, 3) + _matmul("dq,...qk->...dk", small.mT, large)
            return jax.lax.dynamic_update_slice_in_dim(total, added, first, 3)

        sums = add(d_k, queries, d_scores), add(d_v, cotangent, weights.astype(q.dtype))
        return sums, _matmul("qk,...kd->...qd", d_scores, keys).astype(q.dtype)

    sums, d_q = (jnp.zeros_like(k.mT, wide), jnp.zeros_like(v.mT, wide)), []
    for band in _bands(len(q), size, k.shape[2], pattern):
        inputs = (*(x[band.blocks] for x in (q, d_out, log_totals, means)), band.starts)
        sums, d_band = jax.lax.scan(functools.partial(block, band), sums, inputs)
        d_q.append(d_band)
    d_k, d_v = sums
    return jnp.concatenate(d_q), d_k.mT.astype(k.dtype), d_v.mT.astype(v.dtype), None


_attend.defvjp(_forward, _backward)
