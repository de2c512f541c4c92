"""A trainer's splits, each checked once."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from meshfit.configs.defaults import default_config
from meshfit.configs.errors import UsageError, suggest
from meshfit.configs.validation import with_changes
from meshfit.data.fields import UNNAMED, Fields
from meshfit.data.loader import Loader
from meshfit.data.shards import Shards
from meshfit.data.sources import Source, open_source
from meshfit.data.table import is_table, to_host
from meshfit.strategies import Strategy


def example_of(
    source: Source, fields: Fields, config: ConfigDict, devices: Sequence[Any], training: bool
) -> Any:
    """The shapes of one example."""
    shards = Shards(Strategy(devices, default_config().strategy), config.batch_size)
    config = with_changes(config, {"loader.workers": 0})
    return Loader(source, fields, shards, config, training=training).example()


class Splits:
    def __init__(self, data: Any, noticed: set[str]) -> None:
        if not isinstance(data, Mapping) or "train" not in data:
            got = (
                f"the keys {list(data)}"
                if isinstance(data, Mapping)
                else f"a {type(data).__name__}"
            )
            raise UsageError(
                f"make_data returned {got}. Return a dict from split name to source that has "
                "'train', as in {'train': {'x': x, 'y': y}}."
            )
        self.data = {name: to_host(source, name) for name, source in data.items()}
        self.sources = {name: open_source(source, name) for name, source in self.data.items()}
        self.fields = {name: Fields(name, noticed) for name in self.sources}
        self._opened = self._identities()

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
        raws = (x.raw if isinstance(x, Source) else x for x in self.data.values())
        return [raw for raw in raws if not is_table(raw)]

    def example(self, name: str, config: ConfigDict, devices: Sequence[Any]) -> Any:
        return example_of(*self[name], config, devices, training=name == "train")

    def __getitem__(self, name: str) -> tuple[Source, Fields]:
        if name not in self.sources:
            raise UsageError(f"make_data has no split {name!r}. {suggest(name, self.sources)}")
        return self.sources[name], self.fields[name]

    @property
    def held_out(self) -> list[str]:
        return [name for name in self.sources if name != "train"]

    @property
    def lengths(self) -> dict[str, int | None]:
        return {name: None if s.is_stream else len(s.raw) for name, s in self.sources.items()}

    @contextlib.contextmanager
    def training_loader(
        self, shards: Shards, config: ConfigDict, position: int
    ) -> Iterator[Loader]:
        loader = Loader(*self["train"], shards, config, position=position, training=True)
        with contextlib.closing(loader):
            yield loader
