"""Decides when to save."""

import time
from collections.abc import Callable
from typing import Any

from meshfit.checkpoints.record import Record
from meshfit.checkpoints.saving import Saver
from meshfit.checkpoints.steps import describe_best
from meshfit.cluster import hosts
from meshfit.hooks.best import Best
from meshfit.reporting.console import notice
from meshfit.run import Callback, Run


class Saving(Callback):
    """Runs after the other hooks, so that a step's log lines are written before its checkpoint."""

    def __init__(
        self,
        saver: Saver,
        every: int | None,
        best: Best | None,
        config: dict[str, Any],
        hook_states: Callable[[], dict[str, Any]],
    ) -> None:
        self.every = every
        self._saver, self._best, self._config, self._hook_states = saver, best, config, hook_states

    def on_start(self, run: Run) -> None:
        if self._best:
            self._best.check(run)

    def on_step(self, run: Run) -> None:
        run._save_now = True

    def between_calls(self, run: Run) -> None:
        self._saver.check()
        if (self._improved(run) or run._save_now) and not run._is_ending:
            self._save(run)

    def on_end(self, run: Run) -> None:
        self._improved(run)
        self.save_and_wait(run)

    def save_and_wait(self, run: Run) -> None:
        self._save(run)
        self._saver.wait()

    def _improved(self, run: Run) -> bool:
        best = self._best
        if best is None or not run._stepper.is_settled:
            return False
        # A callback may have logged it on the lead host alone.
        improved, state = hosts.from_lead(
            lambda: (best.update(run.step, run.metrics), best.get_state())
        )
        best.set_state(state)
        return bool(improved)

    def _save(self, run: Run) -> None:
        progress, run._save_now = run._stepper.progress, False
        if progress.saved_step != progress.step:
            run._stepper.settle()
            record = Record(progress.step, progress.position, self._config, self._hook_states())
            self._saver.save(progress.state, record, self._best.step if self._best else None)
            progress.saved_step, run._saved_at = progress.step, time.monotonic()

    def get_state(self) -> Any:
        return self._best and self._best.get_state()

    def set_state(self, state: Any) -> None:
        if self._best:
            self._best.set_state(state)
            if self._best.step is None:
                notice(
                    "checkpoint.best has changed, so only steps from here on can be the best. The "
                    f"old best, {describe_best(state)}, will be pruned like any other step."
                )
