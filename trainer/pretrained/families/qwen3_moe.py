"""Qwen 3 with a mixture of experts in every layer."""

from meshfit.configs import values
from meshfit.pretrained import decoder_configs as decoders
from meshfit.pretrained.architecture import Architecture
from meshfit.pretrained.fields import COUNT, OFF, Fields


def read(fields: Fields) -> Architecture:
    fields = fields.over(num_key_value_heads=4, use_sliding_window=False, sliding_window=4096)
    fields = fields.over(num_experts=128, num_experts_per_tok=8)
    fields.require(decoder_sparse_step=(1,), mlp_only_layers=OFF)
    normalize = fields.read("norm_topk_prob", values.flag, False)
    return decoders.read(
        fields,
        "Qwen3Moe",
        windows=decoders.windows(fields),
        biased=decoders.biased(fields),
        has_head_norms=True,
        hidden=fields.read("moe_intermediate_size", COUNT, 768),
        experts=decoders.mixture(fields, normalize, "mlp", "gate_proj", "up_proj", "down_proj"),
    )
