"""Sources of examples. See docs/data.md.

Arrays, and anything with `__len__` and `__getitem__`, are sources as they are. The functions here
make the other kinds.
"""

from meshfit.data.conversations import chat
from meshfit.data.packing import pack
from meshfit.data.plain_text import documents
from meshfit.data.selections import mix, take
from meshfit.data.sources import from_stream, pad_to_buckets, transform
from meshfit.data.tfds import from_tfds
from meshfit.data.tokens import from_tokens

__all__ = [
    "chat",
    "documents",
    "from_stream",
    "from_tfds",
    "from_tokens",
    "mix",
    "pack",
    "pad_to_buckets",
    "take",
    "transform",
]
