"""Reads one stream on one host: its epochs, its shuffle buffer, and going back to a place in it.

A *mark* is such a place, as JSON. It has the epoch and the number of examples read in it, the
stream's own state from a little earlier, and checksums of the last few examples. A resume reads
those again, which proves that it stands where the run stood.
"""

import collections
import contextlib
import copy
import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from meshfit.console import notice
from meshfit.data.batched import is_instance
from meshfit.data.fields import where
from meshfit.data.stream_states import checksum, decode, encode, has_state
from meshfit.errors import UsageError
from meshfit.trees import Example, Json

_CHECKED = 8
_SKIPPED_AT_ONCE = 256


@dataclasses.dataclass(frozen=True)
class Stream:
    """Examples that can only be read in order. `make` and `shuffle` are `from_stream`'s."""

    make: Callable[..., Iterable[Example]]
    shuffle: int = 0
    iterable: Iterable[Example] | None = None  # The user's object, if that was given directly.

    @classmethod
    def of(cls, iterable: Any, shuffle: int = 0) -> "Stream":
        """The stream of an iterable that can be started again."""
        if not has_state(iterable) or _is_from_datasets(iterable):
            return cls(lambda: iterable, shuffle, iterable)
        first = copy.deepcopy(iterable.state_dict())

        def rewound() -> Iterable[Example]:
            # It keeps its place in itself, so each reader needs one of its own.
            own = copy.copy(iterable)
            own.load_state_dict(copy.deepcopy(first))
            return own

        return cls(rewound, shuffle, iterable)

    def accepts(self, argument: str) -> bool:
        return argument in inspect.signature(self.make).parameters

    def open(self, epoch: int = 0, start: int = 0) -> Iterable[Example]:
        """One epoch's examples. `start` counts only if `make` accepts it."""
        offered = {"host": jax.process_index(), "hosts": jax.process_count()}
        offered |= {"start": start, "epoch": epoch}
        iterable: Any = self.make(**{name: x for name, x in offered.items() if self.accepts(name)})
        first = 0
        if _is_from_datasets(iterable):
            # Its place is kept in objects that it shares with the datasets that were made from it,
            # and a loaded state sticks. Its dicts are left shared: one is a cache of the process.
            shared = {id(x): x for x in vars(iterable).values() if isinstance(x, dict)}
            iterable, first = copy.deepcopy(iterable, shared), iterable.epoch
        if hasattr(iterable, "set_epoch") and not self.accepts("epoch"):
            iterable.set_epoch(first + epoch)
        return iterable


def _is_from_datasets(iterable: object) -> bool:
    return is_instance(iterable, "datasets", "IterableDataset")


def _copied(example: Example) -> Example:
    """`example` as it is now, since a stream may refill the same dict or array for the next."""
    if isinstance(example, np.ndarray):
        return example.copy()
    if isinstance(example, dict | collections.UserDict):
        own = copy.copy(example)
        own.update({key: _copied(x) for key, x in example.items()})
        return own
    if isinstance(example, list):
        is_flat = example and isinstance(example[0], int | float)
        return list(example if is_flat else map(_copied, example))
    if isinstance(example, tuple):
        items = map(_copied, example)
        return type(example)(*items) if hasattr(example, "_fields") else tuple(items)
    return example.clone() if is_instance(example, "torch", "Tensor") else example


class Reader:
    """Gives a stream's examples, epoch after epoch if it `repeats`.

    The shuffle buffer is filled, shuffled and emptied in turn. So a resume needs only the examples
    of the last filling, and none has to be stored.

    Attributes:
        epoch: That of the examples in the buffer.
        checksums: Of the last examples that were read.
    """

    def __init__(self, stream: Stream, split: str, seed: int | None, repeats: bool) -> None:
        """With no `seed`, the examples keep the stream's order."""
        self._stream, self._split, self._seed, self._repeats = stream, split, seed, repeats
        self._shuffle = 0 if seed is None else stream.shuffle
        self._can_seek = stream.accepts("start")
        self._wants_states = seed is not None and not self._can_seek
        self.epoch = self._count = 0
        self.checksums: collections.deque[int] = collections.deque(maxlen=_CHECKED)
        self._states: collections.deque[tuple[int, Any]] = collections.deque()  # With each count.
        self._buffer: collections.deque[Example] = collections.deque()
        self._filled = 0  # The size of the last filling, and the key that shuffled it.
        self._key: list[int] | None = None
        self._examples: Iterator[Example] | None = None
        self._iterable: Any = None
        self._stateful: Any = None
        self._left_at: object = None  # Its state after the last read, if others could move it.
        self._any: list[Example] = []

    def take(self, count: int) -> list[Example]:
        """The next `count` examples; fewer once the stream has ended."""
        taken: list[Example] = []
        while len(taken) < count and self.fill(count - len(taken)):
            size = min(count - len(taken), len(self._buffer))
            taken += [self._buffer.popleft() for _ in range(size)]
        return taken

    def fill(self, wanted: int) -> bool:
        """Makes sure that the buffer has an example. False if the stream has ended."""
        if self._buffer:
            return True
        examples = self._read_on(self._shuffle or wanted)
        key = None
        if self._shuffle:
            host = jax.process_index() if self._stream.accepts("host") else 0
            key = [self._seed or 0, host, self.epoch, self._count]
        self._hold(examples, key, len(examples))
        return bool(examples)

    def any_example(self) -> Example:
        """An example to take shapes or padding from, without consuming it."""
        if not (self._any or self.fill(1)) and self._count:  # A resume began at its very end.
            self._any = Reader(self._stream, self._split, None, False).take(1)
        if not self._any:
            raise UsageError(
                f"{where(self._split)}: the stream is empty on host {jax.process_index()}. "
                "Give every host at least one example."
            )
        return self._any[0]

    def mark(self) -> Json:
        """The place before the next example that `take` would give."""
        count, state = self._states[0] if self._states else (0, None)
        return {
            "epoch": self.epoch,
            "count": self._count,
            "buffer": {"filled": self._filled, "left": len(self._buffer), "key": self._key},
            "state": state,
            "state_count": count,
            "checksums": None if self._can_seek else list(self.checksums),
        }

    def go_to(self, mark: Json) -> None:
        """Goes back to a `mark`, or raises if the stream no longer leads there."""
        self.epoch, buffer = mark["epoch"], mark["buffer"]
        held = buffer["filled"] if buffer["left"] else 0
        examples = None
        if self._can_seek:
            self._open(mark["count"] - held)
            examples = self._read(held)
        elif mark["state"] is not None:
            # A state may be inexact, as that of `datasets` is after its `shuffle`.
            with contextlib.suppress(UsageError):
                self._open(mark["state_count"], mark["state"])
                examples = self._read_up_to(mark, held)
            if examples is None:
                notice(
                    f"{where(self._split)}: the stream's state_dict does not lead back to its "
                    f"place, so {mark['count']:,} examples are read again. For a quicker resume, "
                    "leave the shuffling to meshfit.data.from_stream(..., shuffle=n)."
                )
        if examples is None:
            self._open()
            examples = self._read_up_to(mark, held)
        if examples is None or len(examples) < held:
            raise UsageError(
                f"{where(self._split)}: the stream's first {mark['count']:,} examples are not "
                "those that the run was trained on, so a resume would repeat or miss some. Seed "
                "its randomness and sort its files, or restore its data. To go on as it is, give "
                "meshfit.data.from_stream a function with a `start` argument, which is trusted. "
                "For other data, use a new workdir with init_from."
            )
        self._hold(examples, buffer["key"], buffer["left"])

    def skip(self, count: int) -> None:
        """Passes over the first `count` examples, for a run that has no mark."""
        if self._can_seek:
            self._open(count)
            return
        while count and (examples := self._read_on(min(count, _SKIPPED_AT_ONCE))):
            count -= len(examples)

    def _read_up_to(self, mark: Json, held: int) -> list[Example] | None:
        """The `held` examples before a mark, or None if they are not what the mark says."""
        while (left := mark["count"] - held - self._count) > 0:
            if not self._read(min(left, _SKIPPED_AT_ONCE)):
                return None
        examples = self._read(held)
        is_alike = mark["checksums"] in (None, list(self.checksums))
        return examples if is_alike and self._count == mark["count"] else None

    def _hold(self, examples: list[Example], key: list[int] | None, left: int) -> None:
        self._filled, self._key = len(examples), key
        if key:
            examples = [examples[i] for i in np.random.default_rng(key).permutation(len(examples))]
        self._buffer = collections.deque(examples[len(examples) - left :])

    def _read_on(self, count: int) -> list[Example]:
        """Up to `count` examples of this epoch, or else of the next."""
        if (examples := self._read(count)) or not (self._repeats and self._count):
            return examples
        self.epoch += 1
        last = self._iterable
        if self._stream.iterable is not None and has_state(last) and not _is_from_datasets(last):
            self._open(again=last)  # Its state may count the epochs.
            examples = self._read(count)
        if not examples:
            self._open()
            examples = self._read(count)
        if not examples:
            raise UsageError(
                f"{where(self._split)}: the stream is empty in epoch {self.epoch}. Give "
                "meshfit.data.from_stream a function that starts it anew on each call."
            )
        return examples

    def _open(self, count: int = 0, state: Any = None, again: Any = None) -> None:
        """Starts this epoch at example `count`, by the stream's `start` argument or its `state`."""
        self._count, self._left_at = count, None
        self.checksums.clear()
        self._states = collections.deque([] if state is None else [(count, state)])
        with self._explained():
            iterable = self._stream.open(self.epoch, count) if again is None else again
            if again is not None and hasattr(again, "set_epoch"):
                again.set_epoch(self.epoch)
            stateful: Any = iterable if has_state(iterable) else iter(iterable)
            if state is not None:
                stateful.load_state_dict(decode(state))
            examples = iter(stateful) if has_state(iterable) else stateful
        self._iterable, self._stateful = iterable, stateful if has_state(stateful) else None
        # Unlike some iterators, this one stays at its end.
        self._examples = itertools.islice(examples, None)

    def _read(self, count: int) -> list[Example]:
        if self._examples is None:
            self._open()
        assert self._examples
        examples: list[Example] = []
        self._refuse_if_moved()
        with self._explained():
            self._note_state()
            for example in itertools.islice(self._examples, count):
                examples.append(_copied(example))
                self._count += 1
            self._left_at = self._shared_state()
        self._any = examples[-1:] or self._any
        self.checksums.extend(map(checksum, examples[-_CHECKED:]))
        needed = self._count - max(len(examples), _CHECKED)
        while len(self._states) > 1 and self._states[1][0] <= needed:
            self._states.popleft()
        return examples

    def _shared_state(self) -> object:
        """The stream's state, if it is kept in an object that another reader may have too."""
        if not (self._wants_states and has_state(self._iterable)):
            return None
        with contextlib.suppress(TypeError):  # `_note_state` reports that.
            if not _is_from_datasets(self._iterable):
                return encode(self._iterable.state_dict())
        return None

    def _refuse_if_moved(self) -> None:
        if self._left_at is not None and self._left_at != self._shared_state():
            raise UsageError(
                f"{where(self._split)}: something else has moved the stream's place, such as "
                "another split that reads the same object, so examples would be repeated or "
                "missed. Make a new one for each reader, as in "
                "meshfit.data.from_stream(lambda: MyStream(...))."
            )

    def _note_state(self) -> None:
        is_noted = self._states and self._states[-1][0] == self._count
        if self._stateful is None or is_noted or not self._wants_states:
            return
        state = self._stateful.state_dict()
        try:
            self._states.append((self._count, encode(state)))
        except TypeError as error:
            self._wants_states = False
            notice(
                f"{where(self._split)}: the stream's state_dict cannot be stored, since {error}. "
                "A resume will read the epoch again up to its place."
            )

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise UsageError(
                f"{where(self._split, None, self._count)}: the stream raised "
                f"{type(error).__name__}: {error}"
            ) from error
