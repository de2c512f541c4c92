"""Qwen 3: norms on the queries and keys."""

from meshfit.pretrained import decoder_configs as decoders
from meshfit.pretrained.architecture import Architecture
from meshfit.pretrained.families.qwen2 import windows
from meshfit.pretrained.fields import Fields


def read(fields: Fields) -> Architecture:
    fields = fields.over(num_key_value_heads=32, head_dim=128)
    biased = decoders.biased(fields)
    return decoders.read(
        fields, "Qwen3", windows=windows(fields), biased=biased, has_head_norms=True
    )
