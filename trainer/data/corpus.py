"""The tokens of all of a source's texts, made once: in memory, or memory-mapped from a cache.

A cache has a folder for each corpus, named by a hash of its texts and its encoder. That holds a
file for each array, which only grows, and a journal of how much of each is sound. The journal is
replaced after the data has reached the disk, so a build that is killed goes on from there.
"""

import contextlib
import dataclasses
import fcntl
import hashlib
import json
import os
import uuid
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from meshfit.console import notice
from meshfit.data.texts import Encoder, Item, Texts, shifted
from meshfit.data.workers import Pool

# Part of each folder's name. Raise it when the same texts would give other files.
_VERSION = 1
_JOURNAL = "journal.json"
# How much text is tokenised at once by each core, in Rust and in Python.
_CHARACTERS, _CHARACTERS_IN_PYTHON = 2**18, 2**17
# Fewer conversations are done before processes would have started.
_FEWEST_FOR_PROCESSES = 10_000


@dataclasses.dataclass(frozen=True)
class Journal:
    """How far a build has come."""

    dtype: str  # Of the ids.
    has_weights: bool
    examples: int = 0
    empty: int = 0  # Examples with nothing to learn.
    sequences: int = 0
    tokens: int = 0
    checksums: Sequence[int] = (0, 0)  # Of the ids and the weights.

    def arrays(self) -> dict[str, tuple[np.dtype, int]]:
        """The dtype and the length of each of a corpus's arrays."""
        return {
            "ids": (np.dtype(self.dtype), self.tokens),
            "weights": (np.dtype(bool), self.tokens * self.has_weights),
            "ends": (np.dtype("<i8"), self.sequences),
            "owners": (np.dtype("<i8"), self.sequences),
        }


class Corpus:
    """A dataset of the sequences of some texts.

    Attributes:
        ids, weights: Those of every sequence, joined.
        ends: Where each sequence ends in those.
        owners: The index of the text that each sequence is from.
        folder: Where they are mapped from, if anywhere.
    """

    def __init__(self, journal: Journal, arrays: dict[str, np.ndarray] | Path) -> None:
        self.journal, self.folder = journal, arrays if isinstance(arrays, Path) else None
        self._arguments = journal, arrays
        if isinstance(arrays, Path):
            arrays = {name: mapped(arrays / name, *x) for name, x in journal.arrays().items()}
        self.ids, self.ends, self.owners = arrays["ids"], arrays["ends"], arrays["owners"]
        self.weights = arrays["weights"] if journal.has_weights else None

    def __reduce__(self) -> tuple[object, ...]:
        return Corpus, self._arguments  # Worker processes map the files anew.

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        return self.piece(index, 0, int(self.ends[index]))

    def piece(self, index: int, start: int, count: int) -> dict[str, np.ndarray]:
        """Up to `count` targets of a sequence, from `start` on, as an example."""
        start += int(self.ends[index - 1]) if index else 0
        span = slice(start, min(start + count + 1, int(self.ends[index])))
        return shifted(self.ids[span], None if self.weights is None else self.weights[span])

    def lengths(self) -> np.ndarray:
        """The number of targets in each sequence."""
        return np.diff(self.ends, prepend=0) - 1


def mapped(file: Path, dtype: np.dtype, count: int) -> np.ndarray:
    """The first `count` values in a file. It raises a ValueError if the file is too short."""
    return np.asarray(np.memmap(file, dtype, "r", shape=count)) if count else np.empty(0, dtype)


def write_whole(file: Path, content: bytes | memoryview) -> None:
    """Replaces `file` so that no reader, and no crash, finds a part of it."""
    partial = file.with_name(f".{file.name}.{uuid.uuid4().hex}")
    try:
        with partial.open("wb") as opened:
            _write_through(opened, content)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def _write_through(file: BinaryIO, content: bytes | memoryview) -> None:
    file.write(content)
    file.flush()
    os.fsync(file.fileno())


@contextlib.contextmanager
def locked(name: Path) -> Iterator[None]:
    """Lets one host or job at a time make `name`, while the others wait for it."""
    name.parent.mkdir(parents=True, exist_ok=True)
    with name.with_name(f".{name.name}.lock").open("ab") as file:
        # Where a file system has no locks, all write the same bytes to the same places.
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def in_memory(texts: Texts) -> Corpus:
    journal, parts = _new_journal(texts.encoder), []
    for after, arrays in _tokenised(texts, journal, all_cores=False):
        journal = after
        parts.append(arrays)
    return Corpus(journal, {name: np.concatenate([x[name] for x in parts]) for name in parts[0]})


def cached(texts: Texts, cache: Path) -> Corpus:
    """The corpus of `texts` in the folder `cache`, which is first built or completed if need be."""
    folder = cache / _name_of(texts, cache)
    journal = _read_journal(folder)
    if not (journal and journal.examples == len(texts)):
        with locked(folder):
            journal = _build(texts, folder, _read_journal(folder) or _new_journal(texts.encoder))
    return Corpus(journal, folder)


def _name_of(texts: Texts, cache: Path) -> str:
    """The name of a corpus's folder. A table on disk is read for it only once."""
    encoder = texts.encoder.digest()

    def hashed(kind: str, digest: str) -> str:
        return f"{kind}-{hashlib.sha256(f'{_VERSION} {encoder} {digest}'.encode()).hexdigest():.32}"

    if not (stamp := texts.stamp()):
        return hashed("tokens", texts.digest())
    note = cache / hashed("table", stamp)

    def noted() -> str | None:
        name = note.read_text("ascii", "replace") if note.exists() else ""
        return name if len(name) == len(hashed("tokens", "")) and name[7:].isalnum() else None

    if not (name := noted()):
        with locked(note):
            if not (name := noted()):
                write_whole(note, (name := hashed("tokens", texts.digest())).encode())
    return name


def _new_journal(encoder: Encoder) -> Journal:
    most = max(encoder.backend().get_vocab().values())
    return Journal("<u2" if most < 2**16 else "<i4", encoder.has_weights)


def _read_journal(folder: Path) -> Journal | None:
    """The folder's journal, unless it is unreadable or the files are shorter than it says."""
    try:
        journal = Journal(**json.loads((folder / _JOURNAL).read_bytes()))
        Corpus(journal, folder)
    except (FileNotFoundError, ValueError, TypeError):
        return None
    return journal


def _build(texts: Texts, folder: Path, journal: Journal) -> Journal:
    if left := len(texts) - journal.examples:
        notice(f"Tokenising {left:,} of {len(texts):,} examples into {folder}. This happens once.")
    folder.mkdir(exist_ok=True)
    with contextlib.ExitStack() as stack:
        files = {}
        for name, (dtype, count) in journal.arrays().items():
            (folder / name).touch()
            files[name] = stack.enter_context((folder / name).open("r+b"))
            files[name].seek(count * dtype.itemsize)
        parts = stack.enter_context(contextlib.closing(_tokenised(texts, journal, all_cores=True)))
        for journal, arrays in parts:
            for name, array in arrays.items():
                if len(array):
                    _write_through(files[name], array.data)
            write_whole(folder / _JOURNAL, json.dumps(dataclasses.asdict(journal)).encode())
    return journal


class _Part(NamedTuple):
    """The sequences of a batch of items."""

    ids: np.ndarray
    weights: np.ndarray
    lengths: list[int]
    owners: list[int]
    examples: int
    empty: int


def _part_maker(encoder: Encoder, dtype: str) -> Callable[[list[Item]], _Part]:
    def make(items: list[Item]) -> _Part:
        found = encoder.encode(items)
        every = [sequence for sequences in found for sequence in sequences]
        return _Part(
            np.concatenate(
                [np.empty(0, int), *(x.ids for x in every)], dtype=dtype, casting="unsafe"
            ),
            np.concatenate(
                [np.empty(0, bool), *(x.weights for x in every if x.weights is not None)]
            ),
            [len(x.ids) for x in every],
            [item.index for item, sequences in zip(items, found, strict=True) for _ in sequences],
            len(items),
            sum(not sequences for sequences in found),
        )

    return make


def _tokenised(
    texts: Texts, journal: Journal, all_cores: bool
) -> Generator[tuple[Journal, dict[str, np.ndarray]], None, None]:
    """What to add to each array for the texts after `journal`, a batch at a time, with the journal
    that follows. Processes are started only with `all_cores`."""
    import loky

    encoder, cores = texts.encoder, loky.cpu_count()
    if encoder.holds_the_gil:
        is_large = (
            all_cores and cores > 1 and len(texts) - journal.examples >= _FEWEST_FOR_PROCESSES
        )
        workers, characters = cores * is_large, _CHARACTERS_IN_PYTHON
    else:  # The tokenizer has threads of its own. A second batch keeps them busy between two.
        workers, characters = 2, _CHARACTERS * cores
    pool = Pool(_part_maker(encoder, journal.dtype), workers, processes=encoder.holds_the_gil)
    with contextlib.closing(pool):
        for part in pool.map(texts.batches(characters, journal.examples)):
            ends = journal.tokens + np.cumsum(part.lengths, dtype="<i8")
            owners = np.array(part.owners, "<i8")
            journal = dataclasses.replace(
                journal,
                examples=journal.examples + part.examples,
                empty=journal.empty + part.empty,
                sequences=journal.sequences + len(ends),
                tokens=journal.tokens + len(part.ids),
                checksums=list(
                    map(zlib.crc32, (part.ids.data, part.weights.data), journal.checksums)
                ),
            )
            yield (
                journal,
                {"ids": part.ids, "weights": part.weights, "ends": ends, "owners": owners},
            )
