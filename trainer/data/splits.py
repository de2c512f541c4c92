"""A trainer's splits, each checked once."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from ml_collections import ConfigDict

from meshfit.configs.errors import UsageError, suggest
from meshfit.data.fields import Fields
from meshfit.data.loader import Loader
from meshfit.data.shards import Shards
from meshfit.data.sources import Source, open_source
from meshfit.data.table import to_host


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
