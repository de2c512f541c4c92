"""Mistral: a sliding window in every layer."""

from meshfit.pretrained import decoder_configs as decoders
from meshfit.pretrained.architecture import Architecture
from meshfit.pretrained.fields import OFF, Fields


def read(fields: Fields) -> Architecture:
    fields = fields.over(eos_token_id=2, num_key_value_heads=8, sliding_window=4096)
    fields.require(attention_bias=OFF, mlp_bias=OFF)
    return decoders.read(fields, "Mistral", windows=decoders.windows(fields))
