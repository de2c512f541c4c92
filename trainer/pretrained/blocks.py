"""One layer of a decoder. Attributes are named as in the published weights."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from meshfit.layers import Experts, attention
from meshfit.model import site as sites
from meshfit.pretrained import parts
from meshfit.pretrained.decoder_sizes import DecoderSizes
from meshfit.pretrained.parts import COLUMNS, ROWS, linear, recomputed
from meshfit.pretrained.rotary import Rotation, rotated
from meshfit.trees import PyTree, wide


class Cache(NamedTuple):
    """The key-value cache. Prompts are padded on the left, so all rows write to the same slot."""

    keys: Array  # With the axes (layer, row, key head, slot, head_dim).
    values: Array
    first: Array  # Each row's first slot that is not padding.
    slot: Array  # Where the next token goes.

    def attend(
        self, q: Array, k: Array, v: Array, size: DecoderSizes, layer: Array
    ) -> tuple[Array, "Cache"]:
        """Adds new tokens' keys and values to the cache, and attends from their queries."""
        keys, values = (
            jax.lax.dynamic_update_slice(
                held, new.swapaxes(1, 2)[None].astype(held.dtype), (layer, 0, 0, self.slot, 0)
            )
            for held, new in ((self.keys, k), (self.values, v))
        )
        (rows, count, _, head_dim), slots = q.shape, jnp.arange(keys.shape[3])
        window = jnp.array([min(w or len(slots), len(slots)) for w in size.windows])[layer]
        behind = self.slot + jnp.arange(count)[:, None] - slots
        seen = (behind >= 0) & (behind < window) & (slots >= self.first[:, None, None])
        grouped = q.reshape(rows, count, k.shape[2], -1, head_dim)
        scores = jnp.einsum("rqhgd,rhkd->rhgqk", grouped, keys[layer]).astype(wide(q.dtype))
        # Finite, since a padding query sees nothing.
        weights = jax.nn.softmax(
            jnp.where(seen[:, None, None], scores * size.attention_scale, -1e30)
        )
        attended = jnp.einsum("rhgqk,rhkd->rqhgd", weights.astype(values.dtype), values[layer])
        return attended.reshape(q.shape), self._replace(keys=keys, values=values)


class Carry(NamedTuple):
    """What the scan over the layers passes from each to the next."""

    hidden: Array
    # The layer's number, once for each row, since a pipeline splits arrays by row.
    layer: Array
    cache: Cache | None

    @property
    def number(self) -> Array:
        """The layer's number. A sketch gets 0, as reading one row would look like mixing them."""
        site = sites.current.value
        return jnp.zeros((), self.layer.dtype) if site and site.is_sketch else self.layer[0]


class Norm(nnx.RMSNorm):
    """RMSNorm, whose scale some families store less 1."""

    def __init__(self, size: DecoderSizes, features: int, **options: Any) -> None:
        init = nnx.initializers.constant(1 - size.norm_offset)
        super().__init__(features, epsilon=size.epsilon, scale_init=init, **options)
        self.offset = size.norm_offset

    def __call__(self, x: Array, mask: Array | None = None) -> Array:
        def normalised(x: Array, scale: Array) -> Array:
            y, own = x.astype(wide(x.dtype)), scale.astype(wide(scale.dtype)) + self.offset
            factor = (
                jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True, where=mask) + self.epsilon)
                * own
            )
            return (y * factor).astype(jnp.result_type(x, scale))

        assert self.scale is not None
        return recomputed(normalised)(x, self.scale[...])


class Attention(nnx.Module):
    def __init__(self, size: DecoderSizes, **options: Any) -> None:
        make: Any = functools.partial(linear, size, **options)
        self.size = size
        queries, keys = size.heads * size.head_dim, size.key_heads * size.head_dim
        self.q_proj = make(size.width, queries, COLUMNS, "qkv" in size.biased)
        self.k_proj = make(size.width, keys, COLUMNS, "qkv" in size.biased)
        self.v_proj = make(size.width, keys, COLUMNS, "qkv" in size.biased)
        self.o_proj = make(queries, size.width, ROWS, "out" in size.biased)
        if size.has_head_norms:
            self.q_norm = Norm(size, size.head_dim, **options)
            self.k_norm = Norm(size, size.head_dim, **options)

    def __call__(
        self, carry: Carry, rope: Rotation, segments: Array | None, drop: nnx.Dropout
    ) -> tuple[Array, Cache | None]:
        size, (x, _, cache) = self.size, carry
        q, k, v = (
            project(x).reshape(*x.shape[:2], -1, size.head_dim)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        if size.has_head_norms:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = (rotated(each, *rope).astype(v.dtype) for each in (q, k))
        if cache is not None:
            attended, cache = cache.attend(q, k, v, size, carry.number)
        elif parts.is_on(drop):
            seen = _seen(size, x.shape[1], segments, carry.number)
            attended = parts.attend_with_dropout((q, k, v), seen, size.attention_scale, drop)
        else:
            attended = _attend((q, k, v), segments, size, carry.number)
        return self.o_proj(attended.reshape(*x.shape[:2], -1)), cache


def _attend(qkv: PyTree, segments: Array | None, size: DecoderSizes, layer: Array) -> Array:
    """Causal attention with the sliding window of layer number `layer`, which is traced."""
    kinds = list(dict.fromkeys(size.windows))
    options: dict[str, Any] = {"causal": True, "segments": segments, "scale": size.attention_scale}
    branches = [functools.partial(attention, window=window, **options) for window in kinds]
    if len(branches) == 1:
        return branches[0](*qkv)
    return jax.lax.switch(jnp.array(list(map(kinds.index, size.windows)))[layer], branches, *qkv)


def _seen(size: DecoderSizes, length: int, segments: Array | None, layer: Array) -> Array:
    behind = jnp.arange(length)[:, None] - jnp.arange(length)
    seen = (behind >= 0) & (behind < jnp.array([w or length for w in size.windows])[layer])
    return seen[None] if segments is None else seen & (segments[:, :, None] == segments[:, None])


class GatedMlp(nnx.Module):
    def __init__(self, size: DecoderSizes, **options: Any) -> None:
        make: Any = functools.partial(linear, size, biased="mlp" in size.biased, **options)
        self.activation = size.activation
        self.gate_proj = make(size.width, size.hidden, COLUMNS)
        self.up_proj = make(size.width, size.hidden, COLUMNS)
        self.down_proj = make(size.hidden, size.width, ROWS)

    def __call__(self, x: Array, mask: Array | None) -> Array:
        gated = recomputed(lambda gate, up: parts.ACTIVATIONS[self.activation](gate) * up)
        return self.down_proj(gated(self.gate_proj(x), self.up_proj(x)))


class DecoderBlock(nnx.Module):
    def __init__(self, size: DecoderSizes, **options: Any) -> None:
        self.size = size
        self.input_layernorm = Norm(size, size.width, **options)
        self.self_attn = Attention(size, **options)
        self.post_attention_layernorm = Norm(size, size.width, **options)
        if mixture := size.experts:
            counts = size.width, size.hidden, mixture.total, mixture.top_k
            self.mlp: Experts | GatedMlp = Experts(*counts, normalize=mixture.normalize, **options)
        else:
            self.mlp = GatedMlp(size, **options)
        if size.has_output_norms:
            self.pre_feedforward_layernorm = Norm(size, size.width, **options)
            self.post_feedforward_layernorm = Norm(size, size.width, **options)
        # Here and not in `Attention`, which is in eval mode if it is all frozen.
        self.dropout = parts.dropout(size.attention_dropout, options["rngs"])

    def __call__(self, carry: Carry, ropes: list[Rotation], segments: Array | None) -> Carry:
        """`ropes` has a second one if the layers with a window have their own."""
        size, (x, layer, _), rope = self.size, carry, ropes[0]
        if size.window_rope:
            slides = jnp.array([w is not None for w in size.windows])[carry.number]
            rope = jax.tree.map(functools.partial(jnp.where, slides), ropes[1], rope)
        normed = carry._replace(hidden=self.input_layernorm(x))
        attended, cache = self.self_attn(normed, rope, segments, self.dropout)
        is_real = None if segments is None else segments != 0
        if size.has_output_norms:
            x += self.post_attention_layernorm(attended)
            mixed = self.mlp(self.pre_feedforward_layernorm(x), is_real)
            return Carry(x + self.post_feedforward_layernorm(mixed), layer + 1, cache)
        x += attended
        return Carry(x + self.mlp(self.post_attention_layernorm(x), is_real), layer + 1, cache)
