"""Ready-made callbacks. Write your own by subclassing `meshfit.Callback`."""

from collections.abc import Callable, Mapping
from typing import Any

from meshfit.configs.values import read_argument, whole
from meshfit.console import say
from meshfit.loop.best import Best
from meshfit.loop.run import Callback, Run
from meshfit.trees import Json

__all__ = ["EarlyStopping", "Sample"]


class EarlyStopping(Callback):
    """Stops after `patience` measurements in a row that fail to beat the best by `min_delta`.

    `metric` is "[min:|max:][split/]name", as for `checkpoint.best`. A run that stopped stays
    stopped when it is started again, unless `patience` is raised.
    """

    def __init__(self, metric: str = "loss", patience: int = 3, min_delta: float = 0.0) -> None:
        self._patience = read_argument("EarlyStopping: patience", patience, whole(1))
        self._metric, self._min_delta = metric, min_delta
        self._state: Json = {}

    def on_start(self, run: Run) -> None:
        self._best = Best(self._metric, run, "EarlyStopping: metric")
        if not run.step:  # This object may have served another trainer.
            self._state = {}
        self._best.set_state(self._state.get("best"))
        self._waited = self._state.get("waited", 0) if self._best.step is not None else 0
        self._stop_if_due(run)

    def between_calls(self, run: Run) -> None:
        improved = self._best.update(run.step, run.metrics, self._min_delta)
        if improved is not None:
            self._waited = 0 if improved else self._waited + 1
            self._state = {"best": self._best.get_state(), "waited": self._waited}
            self._stop_if_due(run)

    def _stop_if_due(self, run: Run) -> None:
        if self._waited >= self._patience:
            best = self._best
            say(
                f"Stopping early: {best.split}/{best.name} has not improved since step "
                f"{best.step}. To go on, raise patience (now {self._patience})."
            )
            run.stop()

    def get_state(self) -> Json:
        return self._state

    def set_state(self, state: Json) -> None:
        self._state = state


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
