"""The transformer encoder that text and vision models share."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from meshfit.configs import values
from meshfit.layers import Stack, attention
from meshfit.pretrained import parts
from meshfit.pretrained.architecture import Architecture
from meshfit.pretrained.fields import COUNT, LAYERS, Fields
from meshfit.pretrained.parts import COLUMNS, ROWS, recomputed


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderSizes(Architecture):
    width: int
    hidden: int  # The MLP's inner width.
    heads: int
    layers: int
    epsilon: float
    activation: str
    dropout: float
    attention_dropout: float
    norms_first: bool = False  # Or after each residual sum.
    has_qkv_bias: bool = True


def read_sizes(fields: Fields, usual_dropout: float) -> dict[str, Any]:
    """The attributes of `EncoderSizes` that its families' configs name alike."""
    width, heads = (
        fields.read("hidden_size", COUNT, 768),
        fields.read("num_attention_heads", COUNT, 12),
    )
    if width % heads:
        raise fields.refusal("num_attention_heads", f", as it does not divide a width of {width}")
    fields.require(head_dim=(width // heads,))
    return {
        "width": width,
        "heads": heads,
        "hidden": fields.read("intermediate_size", COUNT, 3072),
        "layers": fields.read("num_hidden_layers", LAYERS, 12),
        "epsilon": fields.read("layer_norm_eps", values.number(), 1e-12),
        "init_stddev": fields.read("initializer_range", values.number(zero=True), 0.02),
        "activation": parts.read_activation(fields, "hidden_act", "gelu"),
        "dropout": fields.rate("hidden_dropout_prob", usual_dropout),
        "attention_dropout": fields.rate("attention_probs_dropout_prob", usual_dropout),
    }


class LayerNorm(nnx.LayerNorm):
    def __init__(self, size: EncoderSizes, **options: Any) -> None:
        super().__init__(size.width, epsilon=size.epsilon, use_fast_variance=False, **options)

    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        return recomputed(functools.partial(nnx.LayerNorm.__call__, self, mask=mask))(x)


class EncoderBlock(nnx.Module):
    def __init__(self, size: EncoderSizes, **options: Any) -> None:
        make: Any = functools.partial(parts.linear, size, **options)
        self.size = size
        self.query = make(size.width, size.width, COLUMNS, size.has_qkv_bias)
        self.key = make(size.width, size.width, COLUMNS, size.has_qkv_bias)
        self.value = make(size.width, size.width, COLUMNS, size.has_qkv_bias)
        self.out = make(size.width, size.width, ROWS)
        self.up = make(size.width, size.hidden, COLUMNS)
        self.down = make(size.hidden, size.width, ROWS)
        self.attention_norm = LayerNorm(size, **options)
        self.mlp_norm = LayerNorm(size, **options)
        self.dropout = parts.dropout(size.dropout, options["rngs"])
        self.attention_dropout = parts.dropout(size.attention_dropout, options["rngs"])

    def __call__(self, x: Array, mask: Array | None) -> Array:
        x = self._residual(functools.partial(self._attend, mask), self.attention_norm, x)
        activation = recomputed(parts.ACTIVATIONS[self.size.activation])
        return self._residual(lambda x: self.down(activation(self.up(x))), self.mlp_norm, x)

    def _residual(self, branch: Callable[[Array], Array], norm: LayerNorm, x: Array) -> Array:
        if self.size.norms_first:
            return x + self.dropout(branch(norm(x)))
        return norm(x + self.dropout(branch(x)))

    def _attend(self, mask: Array | None, x: Array) -> Array:
        layers, depth = (self.query, self.key, self.value), self.size.width // self.size.heads
        qkv = tuple(layer(x).reshape(*x.shape[:2], -1, depth) for layer in layers)
        if parts.is_on(self.attention_dropout):
            seen = None if mask is None else mask[:, None]
            mixed = parts.attend_with_dropout(qkv, seen, depth**-0.5, self.attention_dropout)
        else:
            mixed = attention(*_hiding_keys(qkv, mask), scale=depth**-0.5)[..., :depth]
        return self.out(mixed.reshape(x.shape))


def _hiding_keys(qkv: tuple[Array, ...], mask: Array | None) -> tuple[Array, ...]:
    """Adds a column that takes 2²⁰ from a hidden key's product with any query, so that the fused
    kernels need no mask. Segments would also hide the real keys from the padding's queries."""
    if mask is None:
        return qkv
    shape, dtype = (*qkv[0].shape[:3], 1), qkv[0].dtype
    columns = jnp.full((), 1024), jnp.where(mask, 0, -1024)[..., None, None], jnp.zeros(())
    return tuple(
        jnp.concatenate([x, jnp.broadcast_to(column, shape).astype(dtype)], 3)
        for x, column in zip(qkv, columns, strict=True)
    )


def stack(size: EncoderSizes, *, rngs: nnx.Rngs, **options: Any) -> Stack:
    return Stack(lambda rngs: EncoderBlock(size, rngs=rngs, **options), size.layers, rngs=rngs)
