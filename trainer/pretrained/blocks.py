"""One layer of the decoder. Attributes are named as in the published weights."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes

from meshfit import trees
from meshfit.layers import attention
from meshfit.pretrained.architecture import Architecture

# A pair of these needs one sum across the tensor group.
COLUMNS, ROWS = ("fsdp", "tensor"), ("tensor", None)


class Cache(NamedTuple):
    """Prompts are padded on the left, so that all rows write to the same slot."""

    keys: jax.Array  # With the axes (layer, row, key head, slot, depth).
    values: jax.Array
    first: jax.Array  # Each row's first slot that is not padding.
    slot: jax.Array  # Where the next token goes.

    def attend(
        self, q: Any, k: Any, v: Any, windows: Sequence[int | None], layer: jax.Array
    ) -> tuple[jax.Array, "Cache"]:
        """Takes in the keys and values of some new tokens, and attends from their queries."""
        keys, values = (
            jax.lax.dynamic_update_slice(
                held, new.swapaxes(1, 2)[None].astype(held.dtype), (layer, 0, 0, self.slot, 0)
            )
            for held, new in ((self.keys, k), (self.values, v))
        )
        (rows, count, _, depth), slots = q.shape, jnp.arange(keys.shape[3])
        window = jnp.array([min(w or len(slots), len(slots)) for w in windows])[layer]
        behind = self.slot + jnp.arange(count)[:, None] - slots
        seen = (behind >= 0) & (behind < window) & (slots >= self.first[:, None, None])
        grouped = q.reshape(rows, count, k.shape[2], -1, depth)
        scores = jnp.einsum("rqhgd,rhkd->rhgqk", grouped, keys[layer]) * depth**-0.5
        # Finite, since a padding query sees nothing.
        weights = jax.nn.softmax(jnp.where(seen[:, None, None], scores, -1e30))
        mixed = jnp.einsum("rhgqk,rhkd->rqhgd", weights, values[layer])
        return mixed.reshape(q.shape), self._replace(keys=keys, values=values)


class Flow(NamedTuple):
    """What goes from layer to layer."""

    hidden: jax.Array
    # The layer's number, once for each row, since a pipeline shares out rows.
    layer: jax.Array
    cache: Cache | None


def linear(
    size: Architecture, inputs: int, outputs: int, axes: Any, biased: bool, **options: Any
) -> nnx.Linear:
    return nnx.Linear(
        inputs,
        outputs,
        use_bias=biased,
        promote_dtype=_promote,
        kernel_init=nnx.with_partitioning(nnx.initializers.normal(size.deviation), axes),
        **options,
    )


def _promote(arrays: Any, /, *, dtype: Any = None, inexact: bool = True) -> Any:
    """A 16-bit kernel goes into the matmul as it is, or the backward pass would keep a copy."""
    return arrays if dtype is None else dtypes.promote_dtype(arrays, dtype=dtype)


def rotation(size: Architecture, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
    angles = positions[..., None, None].astype(jnp.float32) * jnp.float32(size.frequencies)
    return jnp.cos(angles), jnp.sin(angles)


def _rotated(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    a, b = jnp.split(x.astype(trees.wide(x.dtype)), 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


class Attention(nnx.Module):
    def __init__(self, size: Architecture, **options: Any) -> None:
        make: Any = functools.partial(linear, size, **options)
        self.size = size
        queries, keys = size.heads * size.depth, size.key_heads * size.depth
        self.q_proj = make(size.width, queries, COLUMNS, "qkv" in size.biased)
        self.k_proj = make(size.width, keys, COLUMNS, "qkv" in size.biased)
        self.v_proj = make(size.width, keys, COLUMNS, "qkv" in size.biased)
        self.o_proj = make(queries, size.width, ROWS, "out" in size.biased)
        if size.has_head_norms:
            self.q_norm = nnx.RMSNorm(size.depth, epsilon=size.epsilon, **options)
            self.k_norm = nnx.RMSNorm(size.depth, epsilon=size.epsilon, **options)

    def __call__(self, flow: Flow, turn: Any, segments: Any) -> tuple[jax.Array, Cache | None]:
        size, (x, layer, cache) = self.size, flow
        q, k, v = (
            project(x).reshape(*x.shape[:2], -1, size.depth)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        if size.has_head_norms:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = (_rotated(each, *turn).astype(v.dtype) for each in (q, k))
        if cache is None:
            mixed = _attend(q, k, v, segments, size.windows, layer[0])
        else:
            mixed, cache = cache.attend(q, k, v, size.windows, layer[0])
        return self.o_proj(mixed.reshape(*x.shape[:2], -1)), cache


def _attend(q: Any, k: Any, v: Any, segments: Any, windows: Any, layer: jax.Array) -> jax.Array:
    kinds = list(dict.fromkeys(windows))
    ways = [functools.partial(attention, causal=True, segments=segments, window=w) for w in kinds]
    if len(ways) == 1:
        return ways[0](q, k, v)
    return jax.lax.switch(jnp.array([kinds.index(w) for w in windows])[layer], ways, q, k, v)


class GatedMlp(nnx.Module):
    def __init__(self, size: Architecture, **options: Any) -> None:
        make: Any = functools.partial(linear, size, biased="mlp" in size.biased, **options)
        self.gate_proj = make(size.width, size.hidden, COLUMNS)
        self.up_proj = make(size.width, size.hidden, COLUMNS)
        self.down_proj = make(size.hidden, size.width, ROWS)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(nnx.silu(self.gate_proj(x)) * self.up_proj(x))


class DecoderBlock(nnx.Module):
    def __init__(self, size: Architecture, **options: Any) -> None:
        self.input_layernorm = nnx.RMSNorm(size.width, epsilon=size.epsilon, **options)
        self.self_attn = Attention(size, **options)
        self.post_attention_layernorm = nnx.RMSNorm(size.width, epsilon=size.epsilon, **options)
        self.mlp = GatedMlp(size, **options)

    def __call__(self, flow: Flow, turn: Any, segments: Any) -> Flow:
        normed = flow._replace(hidden=self.input_layernorm(flow.hidden))
        mixed, cache = self.self_attn(normed, turn, segments)
        x = flow.hidden + mixed
        return Flow(x + self.mlp(self.post_attention_layernorm(x)), flow.layer + 1, cache)
