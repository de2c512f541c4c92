"""BERT, and the models that use its config, such as MiniLM and E5."""

from typing import ClassVar

from meshfit.pretrained import text_encoder
from meshfit.pretrained.architecture import Architecture
from meshfit.pretrained.fields import Fields


class Bert(text_encoder.TextSizes):
    prefix = "bert"
    modules: ClassVar = text_encoder.BODY | {"pooler": "pooler.dense", "classifier": "/classifier"}


def read(fields: Fields) -> Architecture:
    return text_encoder.read(fields.over(vocab_size=30522, pad_token_id=0), Bert, "Bert")
