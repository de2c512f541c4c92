"""Qwen 2 and 2.5: biases on the queries, keys and values."""

from meshfit.configs import values
from meshfit.pretrained import decoder_configs as decoders
from meshfit.pretrained.architecture import Architecture
from meshfit.pretrained.fields import OFF, Fields


def read(fields: Fields) -> Architecture:
    fields = fields.over(num_key_value_heads=32)
    fields.require(mlp_bias=OFF)
    return decoders.read(fields, "Qwen2", windows=windows(fields), biased=frozenset({"qkv"}))


def windows(fields: Fields) -> tuple[int | None, ...]:
    fields = fields.over(use_sliding_window=False, sliding_window=4096, max_window_layers=28)
    first = fields.read("max_window_layers", values.whole(0), 0)
    return decoders.windows(fields, lambda layer: layer >= first)
