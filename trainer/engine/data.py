"""A trainer's data: `make_data` is called once, and again only if something it read has changed."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax

from meshfit.console import notice
from meshfit.data import comparing, texts
from meshfit.data.fields import Fields
from meshfit.data.sources import Source
from meshfit.data.splits import Splits, encoders_of
from meshfit.engine.watch import Watch
from meshfit.errors import UsageError, some_of
from meshfit.model.patches import set_to


class Data:
    """What `make_data` returned, as `Splits`."""

    def __init__(self, trainer: object) -> None:
        self.watch = Watch(trainer)
        self._splits: Splits | None = None
        self._first_encoder: list[texts.Encoder] = []
        self._noticed: set[str] = set()  # The fields that have been reported as left out.
        self._unnamed: list[Fields] = []  # Of the last source that was given directly.

    @property
    def splits(self) -> Splits:
        if self._splits is None:
            # `make_model` may be the first to ask, under a trace that the data must stay out of.
            with jax.core.eval_context(), set_to(texts.first_made, []) as self._first_encoder:
                try:
                    self._splits = Splits(self.watch.make_data(), self._noticed)
                except FileNotFoundError as error:
                    raise UsageError(f"make_data needs a file that is missing: {error}") from error
            self.watch.start(*self._splits.read_live)
        return self._splits

    @property
    def any_splits(self) -> Splits:
        """`splits`, or none if the trainer has no `make_data` since its user feeds it."""
        return self.splits if self.watch.overrides("make_data") else Splits({}, set())

    @property
    def encoders(self) -> list[texts.Encoder]:
        """Those of the training split. If it holds only their results, the first that was made."""
        train = self.any_splits.sources.get("train")
        return (list(encoders_of(train)) if train else []) or self._first_encoder

    @property
    def all_encoders(self) -> list[texts.Encoder]:
        """`encoders`, and those of the held-out splits."""
        sources = self.any_splits.sources.values()
        return [*self.encoders, *(each for source in sources for each in encoders_of(source))]

    def open(self, split: Any) -> tuple[Source, Fields]:
        """A split, given by name or as a source, that is the same on every host."""
        with self.reading():
            if isinstance(split, str):
                self.splits.compare_hosts(split)
                return self.splits[split]
            source, fields = Splits.unnamed(split, self._noticed)
            self._unnamed = [fields]
            comparing.require_the_same(source, fields.split)
            return source, fields

    def check(self) -> bool:
        """Takes in splits that the user has replaced. True if `make_data` is due again."""
        if self._splits and self._splits.were_replaced:
            self._splits = Splits(self._splits.data, self._noticed)
        return bool(self.watch.changed())

    def drop(self, trainer: object, is_noticed: bool) -> None:
        """Forgets the data. With `is_noticed`, it says why."""
        if self._splits and is_noticed:
            why = some_of(self.watch.changed(), 4) or "the config"
            notice(f"make_data will be called again, after a change in {why}.")
        self._splits, self.watch = None, Watch(trainer)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Wraps reading, so that what a source changes meanwhile does not make the data stale.

        It also explains the KeyError for a field that was left out, as text or missing.
        """
        try:
            yield
        except KeyError as error:
            splits = self._splits.fields.values() if self._splits else ()
            for fields in (*self._unnamed, *splits):
                for name, message in fields.left_out.items():
                    if error.args == (name.rpartition("/")[2],):
                        raise UsageError(message) from error
            raise
        finally:
            self.watch.absorb()
