"""A trainer's splits, each checked once."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from meshfit.configs.defaults import default_config
from meshfit.configs.validation import with_changes
from meshfit.data import comparing
from meshfit.data.batched import Subset
from meshfit.data.conversations import Conversations
from meshfit.data.cursor import name_when_alone
from meshfit.data.fields import UNNAMED, Fields
from meshfit.data.loader import Loader
from meshfit.data.mixtures import Mixture, origin_of, origin_of_split
from meshfit.data.packing import Rows
from meshfit.data.shards import Shards
from meshfit.data.sources import Source, open_source
from meshfit.data.streams import Stream
from meshfit.data.table import is_table, to_host
from meshfit.data.texts import Encoder, Texts
from meshfit.errors import UsageError, some_of, suggest
from meshfit.strategies import Strategy
from meshfit.trees import Json


def example_of(
    source: Source, fields: Fields, config: ConfigDict, devices: Sequence[Any], training: bool
) -> Any:
    """The shapes of one example."""
    shards = Shards(Strategy(devices, default_config().strategy), config.batch_size)
    config = with_changes(config, {"loader.workers": 0})
    return Loader(source, fields, shards, config, training=training).example()


def _raws(source: Any) -> Iterator[Any]:
    if isinstance(source, Source | Subset):
        yield from _raws(source.raw)
    elif isinstance(source, Mixture):
        yield from (raw for part in source.sources.values() for raw in _raws(part))
    elif isinstance(source, Stream) and source.iterable is not None:
        yield from (source, source.iterable)
    else:
        yield source


def encoders_of(source: Source) -> Iterator[Encoder]:
    """What makes a source's tokens, where `chat` or `documents` do."""
    for raw in _raws(source):
        if isinstance(texts := raw.texts if isinstance(raw, Rows) else raw, Texts):
            yield texts.encoder


def differs_from_format_1(source: Source) -> bool:
    """Whether `chat` and `pack` gave a run of format 1 other rows. It may read every example."""
    for raw in _raws(source):
        if isinstance(raw, Rows) and raw.counts.dropped:
            return True
        texts = raw.texts if isinstance(raw, Rows) else raw
        if isinstance(texts, Texts) and isinstance(encoder := texts.encoder, Conversations):
            items = (item for batch in texts.batches(2**16) for item in batch)
            return not all(map(encoder.is_as_in_format_1, items))
    return False


def _no_training_split(got: str) -> UsageError:
    return UsageError(
        f"make_data returned {got}. Return a dict from split name to source that has 'train', as "
        "in {'train': {'x': x, 'y': y}}."
    )


def _part_with(length: int | None, parts: Mapping[str, int | None], fix: str) -> str | None:
    """Which part of a mixture is the 'train' split of another start, going by its length."""
    alike = [name for name, own in parts.items() if own == length]
    if len(alike) > 1 and "train" not in alike:
        what = "are all streams" if length is None else f"all have {length:,} examples"
        raise UsageError(
            f"The 'train' split has joined or left a mixture, and should go on from its place. But "
            f"it could be any of the parts {some_of(alike)}, which {what}. {fix}"
        )
    return "train" if "train" in alike else next(iter(alike), None)


class Splits:
    """A trainer's splits by name. A missing "train" is an error only once it is asked for."""

    def __init__(self, data: Any, noticed: set[str]) -> None:
        if not isinstance(data, Mapping):
            raise _no_training_split(f"a {type(data).__name__}")
        self.data = {name: to_host(source, name) for name, source in data.items()}
        self.sources = {name: open_source(source, name) for name, source in self.data.items()}
        self.fields = {name: Fields(name, noticed) for name in self.sources}
        self._opened = self._identities()
        self._compared: set[str] = set()

    @staticmethod
    def unnamed(source: Any, noticed: set[str]) -> tuple[Source, Fields]:
        return open_source(source, UNNAMED), Fields(UNNAMED, noticed)

    def _identities(self) -> list[tuple[Any, Any]]:
        tables = [source for source in self.data.values() if isinstance(source, dict)]
        return [item for mapping in (self.data, *tables) for item in mapping.items()]

    @property
    def were_replaced(self) -> bool:
        """Whether the user has put another split, or another column, into `data`."""
        now, then = ([(k, id(x)) for k, x in each] for each in (self._identities(), self._opened))
        return now != then

    @property
    def read_live(self) -> list[Any]:
        """The user's own objects that examples are taken from as they are needed."""
        return [raw for x in self.data.values() for raw in _raws(x) if not is_table(raw)]

    def compare_hosts(self, name: str) -> None:
        """Raises unless all hosts have the same examples in a split. It is checked once."""
        if name not in self._compared:
            comparing.require_the_same(self[name][0], name)
            self._compared.add(name)

    def example(self, name: str, config: ConfigDict, devices: Sequence[Any]) -> Any:
        return example_of(*self[name], config, devices, training=name == "train")

    def __getitem__(self, name: str) -> tuple[Source, Fields]:
        if name == "train" and name not in self.sources:
            raise _no_training_split(f"the keys {list(self.sources)}")
        if name not in self.sources:
            raise UsageError(f"make_data has no split {name!r}. {suggest(name, self.sources)}")
        return self.sources[name], self.fields[name]

    @property
    def held_out(self) -> list[str]:
        return [name for name in self.sources if name != "train"]

    @property
    def lengths(self) -> dict[str, int | None]:
        """The length of each split, or None for a stream. A mixture's parts are "split/part"."""
        return {name: source.length for name, source in self.parts.items()}

    @property
    def parts(self) -> dict[str, Source]:
        """The splits by name, with each mixture's parts in its place, as "split/part"."""
        parts: dict[str, Source] = {}
        for name, source in self.sources.items():
            if source.mixture:
                parts |= {f"{name}/{part}": x for part, x in source.mixture.sources.items()}
            else:
                parts[name] = source
        return parts

    def state(self, last: Mapping[str, Any], position: int) -> Json:
        """What a checkpoint keeps of the data. `last` is the same, from the run so far."""
        origin, joined = self._origin(last, position)
        streams = dict(last.get("streams", {})) if position else {}
        if joined and (place := streams.pop(name_when_alone(last.get("mix")), None)):
            streams[joined] = place
        packed = {
            n: raw for n, x in self.parts.items() for raw in _raws(x) if isinstance(raw, Rows)
        }
        rows = {name: raw.counts.checksum for name, raw in packed.items()}
        return {"lengths": self.lengths, "mix": origin, "streams": streams, "packed": rows}

    def _origin(self, last: Mapping[str, Any], position: int) -> tuple[Json | None, str | None]:
        """Where the parts of "train" stand, also as a split joins a mixture or is left of one.

        If it has just joined one, the name of its part comes second.
        """
        source, origin = self.sources.get("train"), last.get("mix")
        if source is None:
            return None, None
        before, part = last.get("lengths", {}) if position else {}, None
        if mixture := source.mixture:
            if "train" in before:
                part = _part_with(before["train"], mixture.lengths, "Call that part 'train'.")
                origin = part and origin_of_split(part, origin, position)
            return origin_of(mixture, origin, position), part
        if not (origin and position) or "train" in before:
            return origin if position else None, None
        parts = {name: before[f"train/{name}"] for name in origin["shares"]}
        if part := _part_with(source.length, parts, "Make it a mixture of that part alone."):
            return origin_of(Mixture({part: source}, {part: 1}), origin, position), None
        return None, None

    @contextlib.contextmanager
    def training_loader(
        self, shards: Shards, config: ConfigDict, position: int, stored: Json | None = None
    ) -> Iterator[Loader]:
        """A loader of "train" at `position`. `stored` is the run's `state` there."""
        loader = Loader(
            *self["train"], shards, config, position=position, training=True, stored=stored
        )
        with contextlib.closing(loader):
            yield loader
