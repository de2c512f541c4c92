"""Takes steps on the batches of a user's own loop."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from meshfit.cluster.activity import Doing, doing
from meshfit.console import say
from meshfit.data.feed import Feed
from meshfit.data.shards import Shards
from meshfit.engine.engine import Engine
from meshfit.engine.stepper import Stepper
from meshfit.engine.window import StepMetrics
from meshfit.errors import UsageError
from meshfit.loop import starting
from meshfit.loop.loop import Loop
from meshfit.reporting import summary
from meshfit.trees import Batch
from meshfit.units import format_table


class Feeding:
    loop: Loop

    def __init__(self, engine: Engine, shards: Shards) -> None:
        self._engine, self._feed = engine, Feed(shards)
        self._block: Any = None
        self._returned_at: float | None = None
        self.stepper = Stepper(engine, None, self._feed.fields, self._blocks(), per_call=1)

    def _blocks(self) -> Iterator[tuple[Any, int]]:
        while True:
            yield self._block, 1

    def take_step(self, batch: Batch) -> Mapping[str, Any]:
        with doing(Doing.OWN_CODE):
            return self._take_step(batch)

    def _take_step(self, batch: Batch) -> Mapping[str, Any]:
        if self._block is not None:
            raise UsageError("train_on cannot be called from a callback. Call it from your loop.")
        feed = self._feed
        batch = feed.check(batch)
        if self.stepper.survey is None:
            example = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), batch)
            with self._engine.working():
                survey = starting.check_step(self._engine, example)
                route = self._engine.program.training_route(example)
            if route.note:
                say(format_table([summary.exact_path(route)]))
            self.stepper.survey = survey
            feed.accept(example)
        self._block = feed.place(batch)
        if self._returned_at:  # The user's loop is where this run waits for its data.
            waited, clock = time.perf_counter() - self._returned_at, self.stepper.clock
            clock.seconds += waited
            clock.waiting += waited
        try:
            self.loop.take_call()
        finally:
            self._block, self._returned_at = None, time.perf_counter()
        return StepMetrics(self.stepper.last_report)
