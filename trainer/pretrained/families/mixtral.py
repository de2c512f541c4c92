"""Mixtral: Mistral with a mixture of experts in every layer."""

from meshfit.pretrained import decoder_configs as decoders
from meshfit.pretrained.architecture import Architecture
from meshfit.pretrained.fields import OFF, Fields


def read(fields: Fields) -> Architecture:
    fields = fields.over(eos_token_id=2, num_key_value_heads=8, rope_theta=1e6, rms_norm_eps=1e-5)
    fields = fields.over(num_experts=8, num_experts_per_tok=2)
    fields.require(attention_bias=OFF, mlp_bias=OFF, router_jitter_noise=OFF)
    experts = decoders.mixture(fields, True, "block_sparse_moe", "w1", "w3", "w2")
    return decoders.read(fields, "Mixtral", windows=decoders.windows(fields), experts=experts)
