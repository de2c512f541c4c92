"""Reads what the families of decoders share in their configs."""

from collections.abc import Callable
from typing import Any

from meshfit.configs import values
from meshfit.errors import some_of
from meshfit.pretrained import parts, rotary
from meshfit.pretrained.decoder import Decoder, end_tokens
from meshfit.pretrained.decoder_sizes import DecoderSizes, Mixture
from meshfit.pretrained.fields import COUNT, LAYERS, OFF, Fields

# Fields that change the result in some model, and the values that do not.
_IMPLEMENTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("partial_rotary_factor", "is_causal", "embedding_multiplier"), (1,)),
    **dict.fromkeys(("residual_multiplier", "logit_scale", "logits_scaling"), (1,)),
    **dict.fromkeys(("rope_interleaved", "use_mrope", "no_rope_layers", "clip_qkv"), OFF),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping"), OFF),
    **dict.fromkeys(("attention_multiplier", "attention_chunk_size"), OFF),
    **dict.fromkeys(("dual_chunk_attention_config", "use_bidirectional_attention"), OFF),
}


def read(fields: Fields, stem: str, **own: Any) -> DecoderSizes:
    """A decoder like Llama, but for the attributes in `own`."""
    fields.require(**_IMPLEMENTED)
    if "experts" not in own:
        fields.require(num_experts=OFF, num_local_experts=OFF)
    else:
        fields.require(hidden_act=("silu", "swish"))
    width, heads = fields.read("hidden_size", COUNT), fields.read("num_attention_heads", COUNT)
    key_heads, depth = fields.read("num_key_value_heads", COUNT, heads), head_dim(fields)
    if heads % key_heads:
        raise fields.refusal("num_key_value_heads", f", as it does not divide {heads} heads")
    vocabulary = fields.read("vocab_size", COUNT)
    padding = fields.read("pad_token_id", values.whole(-vocabulary, vocabulary - 1), None)
    usual: dict[str, Callable[[], Any]] = {
        "hidden": lambda: fields.read("intermediate_size", COUNT),
        "rope": lambda: rotary.read(fields, depth),
        "activation": lambda: parts.read_activation(fields, "hidden_act", "silu"),
        "attention_scale": lambda: depth**-0.5,
    }
    return DecoderSizes(
        model=Decoder,
        stem=stem,
        vocabulary=vocabulary,
        width=width,
        heads=heads,
        key_heads=key_heads,
        head_dim=depth,
        epsilon=fields.read("rms_norm_eps", values.number(), 1e-6),
        init_stddev=fields.read("initializer_range", values.number(zero=True), 0.02),
        attention_dropout=fields.rate("attention_dropout", 0),
        is_tied=fields.read("tie_word_embeddings", values.flag, False),
        pad_token=None if padding is None else padding % vocabulary,
        end_tokens=end_tokens(fields),
        **{name: read() for name, read in usual.items() if name not in own} | own,
    )


def head_dim(fields: Fields) -> int:
    width, heads = fields.read("hidden_size", COUNT), fields.read("num_attention_heads", COUNT)
    depth = fields.read("head_dim", values.whole(2, 2**16), width // heads)
    if depth % 2 or not depth:
        raise fields.refusal("head_dim", f", as a head of {depth} cannot be rotated in pairs")
    return depth


def biased(fields: Fields, has_mlp_bias: bool = False) -> frozenset[str]:
    """The layers to which `attention_bias` gives a bias, and `mlp_bias` if the family has that."""
    if not has_mlp_bias:
        fields.require(mlp_bias=OFF)
    flags = {"qkv": "attention_bias", "out": "attention_bias", "mlp": "mlp_bias"}
    return frozenset(x for x, flag in flags.items() if fields.read(flag, values.flag, False))


def windows(
    fields: Fields, slides: Callable[[int], bool] = lambda layer: True
) -> tuple[int | None, ...]:
    """Each layer's window: as `layer_types` says, or else where `slides(layer)`."""
    layers, window = fields.read("num_hidden_layers", LAYERS), None
    if fields.read("use_sliding_window", values.flag, True):
        window = fields.read("sliding_window", values.whole(1), None)
    kinds = fields.read("layer_types", values.several(values.text), None)
    if kinds is None:
        return tuple(window if slides(layer) else None for layer in range(layers))
    known = {"full_attention": None} | ({"sliding_attention": window} if window else {})
    if len(kinds) != layers or not set(kinds) <= set(known):
        raise fields.refusal("layer_types", f" (it takes {layers} of {some_of(known)})")
    return tuple(known[kind] for kind in kinds)


def mixture(fields: Fields, normalize: bool, module: str, *kernels: Any) -> Mixture:
    key = "num_local_experts" if "num_local_experts" in fields.given else "num_experts"
    count = fields.read(key, values.whole(1, 2**12))
    top_k = fields.read("num_experts_per_tok", values.whole(1, count))
    return Mixture(count, top_k, normalize, module, kernels)
