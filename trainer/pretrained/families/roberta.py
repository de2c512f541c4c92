"""RoBERTa: BERT with positions that skip the padding, and a pooler that is part of its head."""

from typing import ClassVar

from meshfit.pretrained import text_encoder
from meshfit.pretrained.architecture import Architecture
from meshfit.pretrained.fields import Fields


class Roberta(text_encoder.TextSizes):
    prefix, skips_padding = "roberta", True
    modules: ClassVar = text_encoder.BODY | {
        "pooler": "/classifier.dense",
        "classifier": "/classifier.out_proj",
    }


def read(fields: Fields) -> Architecture:
    return text_encoder.read(fields.over(vocab_size=50265, pad_token_id=1), Roberta, "Roberta")
