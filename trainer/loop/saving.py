"""A run's checkpoints, and which of them is the best."""

from collections.abc import Mapping
from typing import Any

from meshfit.checkpoints.record import Record
from meshfit.checkpoints.saving import Saver
from meshfit.checkpoints.steps import describe_best
from meshfit.cluster import hosts
from meshfit.console import notice
from meshfit.engine.engine import Engine
from meshfit.loop.best import Best
from meshfit.loop.run import Run


class Saving:
    def __init__(self, engine: Engine, saver: Saver, every: int | None, best: Best | None) -> None:
        self.saver = saver
        self._engine, self._every, self._best = engine, every, best

    def next_step(self, run: Run) -> int | None:
        return (run.step // self._every + 1) * self._every if self._every else None

    def has_improved(self, run: Run) -> bool:
        """Whether what was logged at this step makes it the best."""
        best = self._best
        if best is None:
            return False
        # A callback may have logged it on the lead host alone.
        improved, state = hosts.from_lead(
            lambda: (best.update(run.step, run.metrics), best.get_state())
        )
        best.set_state(state)
        return bool(improved)

    def save(self, hook_states: dict[str, Any]) -> None:
        engine = self._engine
        if engine.has_unsaved_state:
            progress = engine.progress
            record = Record(progress.step, progress.position, engine.snapshot.saved, hook_states)
            self.saver.save(progress.state, record, self._best.step if self._best else None)
            engine.note_saved()

    def get_state(self) -> Any:
        return self._best and self._best.get_state()

    def set_state(self, state: Mapping[str, Any]) -> None:
        if self._best:
            self._best.set_state(state)
            if self._best.step is None:
                notice(
                    "checkpoint.best has changed, so only steps from here on can be the best. The "
                    f"old best, {describe_best(state)}, will be pruned like any other step."
                )
