"""The run as callbacks see it, the callback protocol, and the loop."""

import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from meshfit.cluster import hosts
from meshfit.configs.errors import RunError, UsageError
from meshfit.reporting.writers import Writer, loggable
from meshfit.stepper import Stepper

if TYPE_CHECKING:
    from meshfit.trainer import Trainer


class Run:
    """One call of `fit`.

    Attributes:
        trainer: For its `model`, `state`, `evaluate` and `predict`.
        steps: The step at which the run will end.
        metrics: What has been logged at the current step, by split.
        is_lead: True on the one host that prints and writes.
    """

    def __init__(
        self, trainer: "Trainer", stepper: Stepper, steps: int, writers: Sequence[Writer]
    ) -> None:
        self.trainer = trainer
        self.steps = steps
        self.metrics: dict[str, dict[str, Any]] = {}
        self.is_lead = hosts.is_lead()
        self._stepper = stepper
        self._writers = writers
        # `_wants_stop` is this host's wish; the rest is agreed by all hosts.
        self._wants_stop = self._stopped = self._save_now = False
        self._signal = 0
        self._saved_at = time.monotonic()

    @property
    def step(self) -> int:
        """The number of batches done."""
        return self._stepper.progress.step

    def log(self, values: Mapping[str, Any], split: str = "extra") -> None:
        """Sends numbers, text and images to the writers. Only the lead host's are written."""
        if taken := {"step", "split"} & set(values):
            raise UsageError(f"Cannot log a value called {taken.pop()!r}. Call it something else.")
        values = {name: loggable(name, value) for name, value in values.items()}
        self.metrics.setdefault(split, {}).update(values)
        for writer in self._writers:
            try:
                writer.write(self.step, split, values)
            except OSError as error:
                raise RunError(
                    f"Writing the log of step {self.step} failed: {error}. The checkpoints are "
                    "intact. Fix the cause and run the same command again."
                ) from error

    def stop(self) -> None:
        """Ends the run at this step, with a checkpoint. It is enough for one host to call it."""
        self._wants_stop = True

    @property
    def _is_ending(self) -> bool:
        return self.step >= self.steps or self._stopped or bool(self._signal)


class Callback:
    """Something to do between steps. Logging, evaluation and saving are callbacks too.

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


def loop(run: Run, hooks: Sequence[Callback]) -> None:
    stepper = run._stepper
    for hook in hooks:
        hook.on_start(run)
    while not run._is_ending:
        due = [_next_step(hook, run) for hook in hooks]
        if not stepper.advance(until=min(run.steps, *due)):
            break
        run.metrics = {}
        if run.step in due:
            stepper.settle()
        for hook, step in zip(hooks, due, strict=True):
            if step == run.step:
                hook.on_step(run)
        for hook in hooks:
            hook.between_calls(run)
    stepper.settle()
    for hook in hooks:
        hook.on_end(run)


def _next_step(hook: Callback, run: Run) -> int:
    step = hook.next_step(run)
    if step is not None and step <= run.step:
        raise UsageError(
            f"{type(hook).__name__}.next_step gave {step} at step {run.step}. Give a later step, "
            "or None."
        )
    return run.steps + 1 if step is None else int(step)
