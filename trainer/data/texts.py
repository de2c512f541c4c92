"""What `chat` and `documents` share: a dataset of text, and the encoder that makes its tokens."""

import abc
import contextlib
import contextvars
import copy
import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from meshfit.data.batched import Subset, is_datasets_table, read_many
from meshfit.data.sources import Source
from meshfit.errors import UsageError, suggest
from meshfit.trees import Example

# A `transformers` tokenizer with a `tokenizers` backend. Neither library is required.
Tokenizer = Any
_MOST_ROWS_AT_ONCE = 1024
# While `make_data` runs, a list that gets the first encoder that it makes.
first_made = contextvars.ContextVar["list[Encoder] | None"]("first_made", default=None)


class Tokens(NamedTuple):
    """One sequence. `weights`, if any, say which of the tokens are learned."""

    ids: np.ndarray
    weights: np.ndarray | None = None


class Item(NamedTuple):
    """What an encoder has read from the example at `index`."""

    index: int  # type: ignore[assignment]
    value: Any
    size: int  # In characters.


def shifted(ids: np.ndarray, weights: np.ndarray | None) -> dict[str, np.ndarray]:
    """A sequence as an example whose targets are its next tokens."""
    example = {"inputs": ids[:-1].astype(np.int32), "targets": ids[1:].astype(np.int32)}
    return example if weights is None else example | {"weights": weights[1:].astype(np.float32)}


class Encoder(abc.ABC):
    """Turns one field of examples into sequences of tokens."""

    caller: str  # The public function, for errors.
    has_weights: bool
    holds_the_gil: bool

    def __init__(self, tokenizer: Tokenizer, field: str) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise UsageError(
                f"{self.caller} needs a fast tokenizer, which this {type(tokenizer).__name__} is "
                "not. Load one that has a tokenizer.json, with transformers.AutoTokenizer."
            )
        self.tokenizer, self.field = tokenizer, field
        if (made := first_made.get()) == []:
            made.append(self)

    @abc.abstractmethod
    def read(self, example: Example) -> Any:
        """All of an example that decides its tokens, checked, as text or plain lists and dicts."""

    @abc.abstractmethod
    def encode(self, items: Sequence[Item]) -> list[list[Tokens]]:
        """For each item, the sequences that train on it: none, if it has nothing to learn."""

    @abc.abstractmethod
    def whole(self, item: Item) -> Tokens:
        """An item as one sequence."""

    @abc.abstractmethod
    def settings(self) -> object:
        """What decides the tokens, besides the items and the backend."""

    def ends(self) -> list[int]:
        """The tokens with which a model learns to end a text."""
        return [self.tokenizer.eos_token_id]

    def backend(self) -> Any:
        """The Rust tokenizer, without what the user's last call of `tokenizer` has left set."""
        backend = self.tokenizer.backend_tokenizer
        if backend.truncation or backend.padding:
            backend.no_truncation()
            backend.no_padding()
        if backend.encode_special_tokens != self.tokenizer.split_special_tokens:
            backend.encode_special_tokens = self.tokenizer.split_special_tokens
        return backend

    def digest(self) -> str:
        backend = self.backend()
        about = self.caller, self.field, self.settings(), backend.encode_special_tokens
        return hashlib.sha256(f"{about}{backend.to_str()}".encode()).hexdigest()

    def value_in(self, example: Example) -> Any:
        if not isinstance(example, Mapping):
            raise UsageError(
                f"the example is a {type(example).__name__}. Give a dict with {self.field!r}."
            )
        if self.field not in example:
            raise UsageError(f"it has no field {self.field!r}. {suggest(self.field, example)}")
        return example[self.field]

    @contextlib.contextmanager
    def naming(self, index: int) -> Iterator[None]:
        """Begins the errors of the `with` block with the caller and the index."""
        try:
            yield
        except UsageError as error:
            raise UsageError(f"{self.caller}, index {index}: {error}") from error.__cause__


def examples_at(source: Source, indices: Sequence[int]) -> list[Example]:
    """`source[index]` for each of `indices`, read together."""
    pairs = zip(read_many(source.raw, indices), indices, strict=True)
    return [source.transformed(raw, 0, index) for raw, index in pairs]


class Texts:
    """The dataset behind `chat` and `documents`. It tokenises each example as it is read."""

    def __init__(self, source: Source, encoder: Encoder) -> None:
        self.source, self.encoder = source, encoder
        self._rows: np.ndarray | range = range(len(source.raw))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        return shifted(*self.encoder.whole(self.item(index)))

    def original(self, index: int) -> Example:
        """The example of the source that `self[index]` is made from."""
        return self.source[int(self._rows[index])]

    def item(self, index: int) -> Item:
        return self._item(int(self._rows[index]), self.original(index))

    def select(self, indices: np.ndarray | range) -> Self:
        """The texts at `indices`, as `take` gives them."""
        texts, rows = copy.copy(self), self._rows
        if isinstance(indices, range):
            texts._rows = rows[indices.start : indices.stop]
        else:
            texts._rows = indices + rows.start if isinstance(rows, range) else rows[indices]
        return texts

    def batches(self, characters: int, start: int = 0) -> Iterator[list[Item]]:
        """The items from `start` on, in lists of about so many `characters`."""
        batch, size, step = list[Item](), 0, 1
        while start < len(self):
            rows = self._rows[start : start + step]
            indices = rows if isinstance(rows, range) else rows.tolist()
            items = list(map(self._item, indices, examples_at(self.source, indices)))
            for item in items:
                batch.append(item)
                # Even an empty item costs something.
                if (size := size + item.size + 32) >= characters:
                    yield batch
                    batch, size = [], 0
            start += step
            fitting = characters * len(items) // (sum(item.size for item in items) + 1)
            step = max(min(2 * step, fitting, _MOST_ROWS_AT_ONCE), 1)
        if batch:
            yield batch

    def _item(self, index: int, example: Example) -> Item:
        try:
            value = self.encoder.read(example)
        except UsageError:
            with self.encoder.naming(index):
                raise
        return Item(index, value, len(value if isinstance(value, str) else repr(value)))

    def digest(self) -> str:
        """A hash of every item. It reads them all, which is much quicker than tokenising."""
        total = hashlib.sha256()
        for batch in self.batches(2**20):
            for index, value, size in batch:
                text = value if isinstance(value, str) else repr(value)
                total.update(f"{index} {size} {text}".encode(errors="surrogatepass"))
        return total.hexdigest()

    def stamp(self) -> str | None:
        """For a `datasets` table on disk, a hash that changes if its rows do, and reads none."""
        raw, selections = self.source.raw, [self._rows]
        while isinstance(raw, Subset):
            raw, selections = raw.raw, [*selections, raw.indices]
        if self.source.transforms or not is_datasets_table(raw) or raw.format["type"] == "custom":
            return None
        # `datasets` names its own caches by this, but has no public way to read it.
        fingerprint = getattr(raw, "_fingerprint", None)
        names = [file["filename"] for file in raw.cache_files]
        if not (fingerprint and names and all(map(os.path.exists, names))):
            return None
        files = [(x.st_size, x.st_mtime_ns) for x in map(os.stat, names)]
        total = hashlib.sha256(repr((fingerprint, raw.format, names, files)).encode())
        for rows in selections:
            total.update(repr(rows).encode() if isinstance(rows, range) else rows.tobytes())
        return total.hexdigest()
