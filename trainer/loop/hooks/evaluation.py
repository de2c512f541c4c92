"""Evaluates the held-out splits during training."""

from collections.abc import Sequence

from meshfit.loop.decision import Decision
from meshfit.loop.run import Callback, Run


class Evaluation(Callback):
    def __init__(self, every: int | None, splits: Sequence[str], decision: Decision) -> None:
        self.every = every if splits else None
        self._splits, self._decision = splits, decision

    def next_step(self, run: Run) -> int | None:
        step = super().next_step(run)
        return step and min(step, run.steps)

    def on_start(self, run: Run) -> None:
        self._evaluated_at = run.step

    def on_step(self, run: Run) -> None:
        self._evaluated_at = run.step
        for split in self._splits:
            run.log(run.trainer.evaluate(split), split)

    def on_end(self, run: Run) -> None:
        if self.every and self._evaluated_at != run.step and not self._decision.signal:
            self.on_step(run)
