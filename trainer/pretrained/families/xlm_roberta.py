"""XLM-R: RoBERTa for many languages."""

from meshfit.pretrained import text_encoder
from meshfit.pretrained.architecture import Architecture
from meshfit.pretrained.families.roberta import Roberta
from meshfit.pretrained.fields import Fields


def read(fields: Fields) -> Architecture:
    return text_encoder.read(fields.over(vocab_size=30522, pad_token_id=1), Roberta, "XLMRoberta")
