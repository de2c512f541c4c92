"""Llama, and the models that use its config, such as SmolLM."""

from meshfit.pretrained import decoder_configs as decoders
from meshfit.pretrained.architecture import Architecture
from meshfit.pretrained.fields import Fields


def read(fields: Fields) -> Architecture:
    fields = fields.over(eos_token_id=2)
    if any(windows := decoders.windows(fields)):
        raise fields.refusal("sliding_window", " for llama")
    biased = decoders.biased(fields, has_mlp_bias=True)
    return decoders.read(fields, "Llama", windows=windows, biased=biased)
