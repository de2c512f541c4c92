"""Gemma 3's text model: four norms in a layer, and sliding windows with a rotation of their own."""

from meshfit.configs import values
from meshfit.pretrained import decoder_configs as decoders
from meshfit.pretrained import parts, rotary
from meshfit.pretrained.architecture import Architecture
from meshfit.pretrained.fields import COUNT, LAYERS, Fields


def read(fields: Fields) -> Architecture:
    fields = fields.over(
        num_key_value_heads=4, head_dim=256, sliding_window=4096, vocab_size=262208
    )
    fields = fields.over(pad_token_id=0, eos_token_id=1, tie_word_embeddings=True)
    period, depth = fields.read("sliding_window_pattern", LAYERS, 6), decoders.head_dim(fields)
    ropes = fields.section("rope_parameters")
    if ropes.given.keys() - {"full_attention", "sliding_attention"}:
        raise fields.refusal("rope_parameters", " (it takes a section for each of layer_types)")
    full = fields.section("rope_scaling").over(**ropes.section("full_attention").given)
    local_base = fields.read("rope_local_base_freq", values.number(), 1e4)
    local = ropes.section("sliding_attention").over(rope_theta=local_base)
    return decoders.read(
        fields,
        "Gemma3Text",
        windows=decoders.windows(fields, lambda layer: (layer + 1) % period > 0),
        rope=rotary.read(fields.over(rope_theta=1e6), depth, full),
        window_rope=rotary.read(fields, depth, local),
        biased=decoders.biased(fields),
        activation=parts.read_activation(fields, "hidden_activation", "gelu_pytorch_tanh"),
        attention_scale=fields.read("query_pre_attn_scalar", values.number(), 256) ** -0.5,
        embedding_scale=fields.read("hidden_size", COUNT) ** 0.5,
        has_head_norms=True,
        has_output_norms=True,
        norm_offset=1,
    )
