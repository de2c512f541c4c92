"""The run as callbacks see it, and the callback protocol."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from meshfit.cluster import hosts
from meshfit.engine import inference
from meshfit.engine.engine import Engine
from meshfit.engine.stepper import Stepper
from meshfit.errors import RunError, UsageError
from meshfit.loop.decision import Decision
from meshfit.reporting.writers import Writer, loggable
from meshfit.step.phases import prefixed
from meshfit.trees import Batch


class Run:
    """One call of `fit`, or one `training` block.

    Attributes:
        trainer: For its `model`, `state`, `evaluate` and `predict`.
        steps: The step at which the run will end. For `epochs` of a stream, 2**31 - 1.
        metrics: What has been logged at the current step, by split.
        held_out: The names of the splits other than "train".
        is_lead: True on the one host that prints and writes.
    """

    def __init__(
        self,
        trainer: Any,
        engine: Engine,
        stepper: Stepper,
        decision: Decision,
        writers: Sequence[Writer],
        take_step: Callable[[Batch], Mapping[str, Any]] | None = None,
    ) -> None:
        self.trainer = trainer
        self.steps = engine.total_steps()
        self.metrics: dict[str, dict[str, Any]] = {}
        self.is_lead = hosts.is_lead()
        self.held_out = engine.data.any_splits.held_out
        self._engine, self._stepper, self._decision = engine, stepper, decision
        self._writers, self._take_step = writers, take_step

    @property
    def step(self) -> int:
        """The number of batches done."""
        return self._engine.step

    @property
    def finished(self) -> bool:
        """Whether it has reached `steps`, or has been stopped or interrupted."""
        return self.step >= self.steps or self._decision.is_stopped or bool(self._decision.signal)

    @property
    def learning_rate_scale(self) -> float:
        """Multiplies every optimizer's update from the next step on. Set it; it is saved."""
        return self._decision.rate_scale.value

    @learning_rate_scale.setter
    def learning_rate_scale(self, value: float) -> None:
        self._decision.rate_scale.set(value)

    def train_on(self, batch: Batch) -> Mapping[str, Any]:
        """Takes one step on all `batch_size` rows, which are the same on every host.

        The result is that step's metrics, and waits for the devices only when it is read. Once
        `finished`, it takes no step and returns `{}`.
        """
        if self._take_step is None:
            raise UsageError("fit() reads its own batches. Use `with trainer.training() as run:`.")
        return {} if self.finished else self._take_step(batch)

    def metric_names(self, split: str) -> list[str] | None:
        """What meshfit will log for a split. Nothing, for one that this run does not evaluate.
        None for "train" until a user's own loop has given its first batch."""
        engine, survey = self._engine, self._stepper.survey
        if split == "train":
            norms = [prefixed(part.name, "grad_norm") for part in engine.program.phases]
            return [*(entry.name for entry in survey.entries), *norms] if survey else None
        if not engine.config.eval_every:
            return []
        return [entry.name for entry in inference.metrics_of(engine, engine.splits[split])]

    def log(self, values: Mapping[str, Any], split: str = "extra") -> None:
        """Sends numbers, text and images to the writers. Only the lead host's are written."""
        if taken := {"step", "split"} & set(values):
            raise UsageError(f"Cannot log a value called {taken.pop()!r}. Call it something else.")
        values = {name: loggable(name, value) for name, value in values.items()}
        self.metrics.setdefault(split, {}).update(values)
        write_line(self, self.step, split, values)

    def stop(self) -> None:
        """Ends the run at this step, with a checkpoint. It is enough for one host to call it."""
        self._decision.ask_to_stop()


def write_line(run: Run, step: int, split: str, values: Mapping[str, Any]) -> None:
    """Sends values to a run's writers. Reports are read late, so `step` may be an earlier one."""
    for writer in run._writers:
        try:
            writer.write(step, split, values)
        except OSError as error:
            raise RunError(
                f"Writing the log of step {step} failed: {error}. The checkpoints are intact. Fix "
                "the cause and run the same command again."
            ) from error


class Callback:
    """Something to do between steps. Logging and evaluation are callbacks too.

    Every host runs every callback, at the same steps. Let all of them use the model, and keep
    only printing and files to `run.is_lead`.
    """

    # Steps between calls of `on_step`. None means never.
    every: int | None = 1

    def next_step(self, run: Run) -> int | None:
        """The step after `run.step` at which `on_step` is next due. The same on every host."""
        if not self.every or type(self).on_step is Callback.on_step:
            return None
        return (run.step // self.every + 1) * self.every

    def on_start(self, run: Run) -> None:
        """Before the first step of each `fit`, once a checkpoint has been restored."""

    def on_step(self, run: Run) -> None:
        """At a due step, once the devices have finished it."""

    def between_calls(self, run: Run) -> None:
        """After every compiled call, while the devices are still busy. Keep it quick."""

    def on_end(self, run: Run) -> None:
        """After the last step of a `fit` that did not fail."""

    def get_state(self) -> Any:
        """What to keep in each checkpoint: anything that JSON can hold, or None."""

    def set_state(self, state: Any) -> None:
        """Takes back what `get_state` gave, before `on_start`."""
