"""One layer of the decoder. Attributes are named as in the published weights."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from jax import Array
from jax.typing import DTypeLike

from meshfit.layers import attention
from meshfit.pretrained.architecture import Architecture
from meshfit.trees import PyTree, wide

# Sharding annotations of column- and row-parallel kernels. A pair needs one all-reduce.
COLUMNS, ROWS = ("fsdp", "tensor"), ("tensor", None)
Rotation = tuple[Array, Array]  # The cosines and sines of the rotary position embedding.


class Cache(NamedTuple):
    """The key-value cache. Prompts are padded on the left, so all rows write to the same slot."""

    keys: Array  # With the axes (layer, row, key head, slot, head_dim).
    values: Array
    first: Array  # Each row's first slot that is not padding.
    slot: Array  # Where the next token goes.

    def attend(
        self, q: Array, k: Array, v: Array, windows: Sequence[int | None], layer: Array
    ) -> tuple[Array, "Cache"]:
        """Adds new tokens' keys and values to the cache, and attends from their queries."""
        keys, values = (
            jax.lax.dynamic_update_slice(
                held, new.swapaxes(1, 2)[None].astype(held.dtype), (layer, 0, 0, self.slot, 0)
            )
            for held, new in ((self.keys, k), (self.values, v))
        )
        (rows, count, _, head_dim), slots = q.shape, jnp.arange(keys.shape[3])
        window = jnp.array([min(w or len(slots), len(slots)) for w in windows])[layer]
        behind = self.slot + jnp.arange(count)[:, None] - slots
        seen = (behind >= 0) & (behind < window) & (slots >= self.first[:, None, None])
        grouped = q.reshape(rows, count, k.shape[2], -1, head_dim)
        scores = jnp.einsum("rqhgd,rhkd->rhgqk", grouped, keys[layer]) * head_dim**-0.5
        # Finite, since a padding query sees nothing.
        weights = jax.nn.softmax(jnp.where(seen[:, None, None], scores, -1e30))
        attended = jnp.einsum("rhgqk,rhkd->rqhgd", weights, values[layer])
        return attended.reshape(q.shape), self._replace(keys=keys, values=values)


class Carry(NamedTuple):
    """What the scan over the layers passes from each to the next."""

    hidden: Array
    # The layer's number, once for each row, since a pipeline splits arrays by row.
    layer: Array
    cache: Cache | None


def linear(
    size: Architecture, inputs: int, outputs: int, axes: tuple, biased: bool, **options: Any
) -> nnx.Linear:
    """A linear layer whose kernel has the sharding annotation `axes`."""
    init = nnx.with_partitioning(nnx.initializers.normal(size.init_stddev), axes)
    options |= {"use_bias": biased, "promote_dtype": _promote, "kernel_init": init}
    return nnx.Linear(inputs, outputs, **options)


def _promote(arrays: PyTree, /, *, dtype: DTypeLike | None = None, inexact: bool = True) -> PyTree:
    """Casts only if `dtype` is set. Widening a 16-bit kernel would keep a copy for the gradient."""
    return arrays if dtype is None else dtypes.promote_dtype(arrays, dtype=dtype)


def rotation(size: Architecture, positions: Array) -> Rotation:
    angles = positions[..., None, None].astype(jnp.float32) * jnp.float32(size.frequencies)
    return jnp.cos(angles), jnp.sin(angles)


def _rotated(x: Array, cos: Array, sin: Array) -> Array:
    a, b = jnp.split(x.astype(wide(x.dtype)), 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


# A scan stores every intermediate result of every layer, where XLA would otherwise fuse most away.
# These cost next to nothing to compute again, so only their inputs are kept.
_recomputed = functools.partial(jax.checkpoint, prevent_cse=False)


class Norm(nnx.RMSNorm):
    def __call__(self, x: Array, mask: Array | None = None) -> Array:
        return _recomputed(functools.partial(nnx.RMSNorm.__call__, self))(x, mask)


@_recomputed
def _gated(gate: Array, up: Array) -> Array:
    return nnx.silu(gate) * up


class Attention(nnx.Module):
    def __init__(self, size: Architecture, **options: Any) -> None:
        make: Any = functools.partial(linear, size, **options)
        self.size = size
        queries, keys = size.heads * size.head_dim, size.key_heads * size.head_dim
        self.q_proj = make(size.width, queries, COLUMNS, "qkv" in size.biased)
        self.k_proj = make(size.width, keys, COLUMNS, "qkv" in size.biased)
        self.v_proj = make(size.width, keys, COLUMNS, "qkv" in size.biased)
        self.o_proj = make(queries, size.width, ROWS, "out" in size.biased)
        if size.has_head_norms:
            self.q_norm = Norm(size.head_dim, epsilon=size.epsilon, **options)
            self.k_norm = Norm(size.head_dim, epsilon=size.epsilon, **options)

    def __call__(
        self, carry: Carry, rope: Rotation, segments: Array | None
    ) -> tuple[Array, Cache | None]:
        size, (x, layer, cache) = self.size, carry
        q, k, v = (
            project(x).reshape(*x.shape[:2], -1, size.head_dim)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        if size.has_head_norms:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = (_rotated(each, *rope).astype(v.dtype) for each in (q, k))
        if cache is None:
            attended = _attend((q, k, v), segments, size.windows, layer[0])
        else:
            attended, cache = cache.attend(q, k, v, size.windows, layer[0])
        return self.o_proj(attended.reshape(*x.shape[:2], -1)), cache


def _attend(qkv: PyTree, segments: Array | None, windows: tuple, layer: Array) -> Array:
    """Causal attention with the sliding window of layer number `layer`, which is traced."""
    kinds = list(dict.fromkeys(windows))
    causal = functools.partial(attention, causal=True, segments=segments)
    branches = [functools.partial(causal, window=window) for window in kinds]
    if len(branches) == 1:
        return branches[0](*qkv)
    return jax.lax.switch(jnp.array([kinds.index(w) for w in windows])[layer], branches, *qkv)


class GatedMlp(nnx.Module):
    def __init__(self, size: Architecture, **options: Any) -> None:
        make: Any = functools.partial(linear, size, biased="mlp" in size.biased, **options)
        self.gate_proj = make(size.width, size.hidden, COLUMNS)
        self.up_proj = make(size.width, size.hidden, COLUMNS)
        self.down_proj = make(size.hidden, size.width, ROWS)

    def __call__(self, x: Array) -> Array:
        return self.down_proj(_gated(self.gate_proj(x), self.up_proj(x)))


class DecoderBlock(nnx.Module):
    def __init__(self, size: Architecture, **options: Any) -> None:
        self.input_layernorm = Norm(size.width, epsilon=size.epsilon, **options)
        self.self_attn = Attention(size, **options)
        self.post_attention_layernorm = Norm(size.width, epsilon=size.epsilon, **options)
        self.mlp = GatedMlp(size, **options)

    def __call__(self, carry: Carry, rope: Rotation, segments: Array | None) -> Carry:
        normed = carry._replace(hidden=self.input_layernorm(carry.hidden))
        attended, cache = self.self_attn(normed, rope, segments)
        x = carry.hidden + attended
        return Carry(x + self.mlp(self.post_attention_layernorm(x)), carry.layer + 1, cache)
