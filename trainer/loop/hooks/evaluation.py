"""Evaluates the held-out splits during training."""

from collections.abc import Sequence
from typing import Any

from meshfit.engine.engine import Engine
from meshfit.loop.decision import Decision
from meshfit.loop.run import Callback, Run

# No later checkpoint would note that the last step is the best, so its evaluation gets some time.
_LAST_PATIENCE_SECONDS = 10


class _GivenUp(BaseException):
    pass


class Evaluation(Callback):
    """Evaluates every `eval_every` steps. One that a signal cuts short is made on the resume."""

    def __init__(self, engine: Engine, splits: Sequence[str], decision: Decision) -> None:
        self.every = engine.config.eval_every if splits else None
        self._engine, self._splits, self._decision = engine, splits, decision
        self._is_owed = False

    def next_step(self, run: Run) -> int | None:
        step = super().next_step(run)
        return step and min(step, run.steps)

    def on_start(self, run: Run) -> None:
        self._evaluated_at = run.step
        if self._is_owed and self.every:
            self.on_step(run)

    def on_step(self, run: Run) -> None:
        decision, patience = self._decision, _LAST_PATIENCE_SECONDS if run.step >= run.steps else 0

        def give_up_if_signalled() -> None:
            decision.after_call(is_settled=False)
            if decision.signal and decision.seconds_since_signal >= patience:
                raise _GivenUp

        self._evaluated_at, self._is_owed = run.step, True
        self._engine.between_batches = give_up_if_signalled
        decision.restart_pace()
        try:
            results = {split: run.trainer.evaluate(split) for split in self._splits}
        except _GivenUp:
            return
        finally:
            self._engine.between_batches = None
            decision.restart_pace()
        for split, values in results.items():
            run.log(values, split)
        self._is_owed = False

    def on_end(self, run: Run) -> None:
        if self.every and self._evaluated_at != run.step and not self._decision.signal:
            self.on_step(run)

    def get_state(self) -> Any:
        return self._splits if self._is_owed and self.every else None

    def set_state(self, state: Any) -> None:
        self._is_owed = True
