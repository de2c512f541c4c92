"""Ready-made callbacks. Write your own by subclassing `meshfit.Callback`."""

from collections.abc import Callable, Mapping
from typing import Any

from meshfit.configs.values import number, read_argument, whole
from meshfit.console import say
from meshfit.loop.best import Best
from meshfit.loop.run import Callback, Run
from meshfit.trees import Json

__all__ = ["EarlyStopping", "ReduceOnPlateau", "Sample"]


class _Plateau(Callback):
    """Counts the measurements in a row that fail to beat the best by `min_delta`."""

    def __init__(self, metric: str, patience: int, min_delta: float) -> None:
        name = type(self).__name__
        self._patience = read_argument(f"{name}: patience", patience, whole(1))
        self._metric, self._min_delta = metric, min_delta
        self._state: Json = {}

    def on_start(self, run: Run) -> None:
        self._best = Best(self._metric, run, f"{type(self).__name__}: metric")
        if not run.step:  # This object may have served another trainer.
            self._state = {}
        self._best.set_state(self._state.get("best"))
        self._waited = self._state.get("waited", 0) if self._best.step is not None else 0
        self._act_if_due(run)

    def between_calls(self, run: Run) -> None:
        config, split = run.trainer.config, self._best.split
        every = {"train": config.log_every, "extra": 1}.get(split, config.eval_every) or 1
        if run.step >= run.steps and run.step % every:
            return  # A longer run would not measure here, and this one may be made longer.
        improved = self._best.update(run.step, run.metrics, self._min_delta)
        if improved is not None:
            self._waited = 0 if improved else self._waited + 1
            self._act_if_due(run)

    def _act_if_due(self, run: Run) -> None:
        best = self._best
        if self._waited >= self._patience:
            self._act(run, f"{best.split}/{best.name} has not improved since step {best.step}")
        self._state = {"best": best.get_state(), "waited": self._waited}

    def _act(self, run: Run, reason: str) -> None:
        raise NotImplementedError

    def get_state(self) -> Json:
        return self._state

    def set_state(self, state: Json) -> None:
        self._state = state


class EarlyStopping(_Plateau):
    """Stops after `patience` measurements in a row that fail to beat the best by `min_delta`.

    `metric` is "[min:|max:][split/]name", as for `checkpoint.best`. A run that stopped stays
    stopped when it is started again, unless `patience` is raised.
    """

    def __init__(self, metric: str = "loss", patience: int = 3, min_delta: float = 0.0) -> None:
        super().__init__(metric, patience, min_delta)

    def _act(self, run: Run, reason: str) -> None:
        say(f"Stopping early: {reason}. To go on, raise patience (now {self._patience}).")
        run.stop()


class ReduceOnPlateau(_Plateau):
    """Multiplies `run.learning_rate_scale` by `factor` when a metric stops improving.

    That is after `patience` measurements in a row that fail to beat the best by `min_delta`. Then
    it counts afresh. `metric` is as for `EarlyStopping`.
    """

    def __init__(
        self, metric: str = "loss", factor: float = 0.1, patience: int = 3, min_delta: float = 0.0
    ) -> None:
        super().__init__(metric, patience, min_delta)
        self._factor = read_argument("ReduceOnPlateau: factor", factor, number(below=1))

    def _act(self, run: Run, reason: str) -> None:
        run.learning_rate_scale *= self._factor
        self._waited = 0
        say(f"Scaling the learning rate by {run.learning_rate_scale:.3g}: {reason}.")


class Sample(Callback):
    """Logs `function(model)`, a dict of text and images, every `every` steps and at the end.

    An image has the shape (height, width) or (height, width, 3), with floats from 0 to 1 or
    integers from 0 to 255. Every host calls `function`, since the model may span them.
    """

    def __init__(self, function: Callable[[Any], Mapping[str, Any]], every: int) -> None:
        self._function = function
        self.every = read_argument("Sample: every", every, whole(1))

    def next_step(self, run: Run) -> int | None:
        return min(super().next_step(run) or run.steps, run.steps)

    def on_step(self, run: Run) -> None:
        samples = self._function(run.trainer.model)
        run.log(samples if isinstance(samples, Mapping) else {"sample": samples}, "samples")

    def on_start(self, run: Run) -> None:
        self._first_step = run.step

    def on_end(self, run: Run) -> None:
        has_run_dry = not run.finished and run.step > self._first_step  # A stream has ended.
        if has_run_dry and "samples" not in run.metrics:
            self.on_step(run)
