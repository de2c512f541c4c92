"""Documents of plain text as tokens, for pre-training."""

from collections.abc import Sequence

import numpy as np

from meshfit.data.batched import Dataset
from meshfit.data.sources import Source, open_indexable
from meshfit.data.texts import Encoder, Item, Texts, Tokenizer, Tokens
from meshfit.errors import UsageError
from meshfit.trees import Example


def documents(source: Dataset, tokenizer: Tokenizer, *, field: str = "text") -> Source:
    """Tokenises documents into `inputs` and `targets`, each closed by the end token.

    Args:
        source: Examples with text under `field`, or the texts themselves.
        tokenizer: A fast one from `transformers`. If it adds a start token, each document has that.
        field: The name of the text.
    """
    texts = Texts(open_indexable(source, "documents"), _Documents(tokenizer, field))
    texts.item(0)  # Most mistakes are in every example.
    return Source(texts)


class _Documents(Encoder):
    caller, has_weights, holds_the_gil = "documents", False, False

    def __init__(self, tokenizer: Tokenizer, field: str) -> None:
        super().__init__(tokenizer, field)
        if (end := tokenizer.eos_token_id) is None:
            raise UsageError(
                "documents: the tokenizer has no end token to close each document with. Set "
                "tokenizer.eos_token."
            )
        self._end = end

    def read(self, example: Example) -> str:
        text = example if isinstance(example, str) else self.value_in(example)
        if not isinstance(text, str):
            what = "is missing" if text is None else f"is {text!r:.60}, not text"
            raise UsageError(f"the field {self.field!r} {what}. Fix or drop that example.")
        return str(text)

    def encode(self, items: Sequence[Item]) -> list[list[Tokens]]:
        try:
            encodings = self.backend().encode_batch_fast([item.value for item in items])
        except (TypeError, UnicodeError):
            for item in items:
                self._require_unicode(item)
            raise
        found = []
        for item, encoding in zip(items, encodings, strict=True):
            ids = encoding.ids
            if ids[-1:] != [self._end]:
                ids.append(self._end)
            found.append([Tokens(np.array(ids, np.int32))] if item.value and len(ids) > 1 else [])
        return found

    def _require_unicode(self, item: Item) -> None:
        try:
            item.value.encode()
        except UnicodeError as error:
            with self.naming(item.index):
                raise UsageError(f"the text is not Unicode ({error}). Fix or drop it.") from None

    def whole(self, item: Item) -> Tokens:
        (sequences,) = self.encode([item])
        return sequences[0] if sequences else Tokens(np.array([self._end]))

    def settings(self) -> object:
        return self._end
