"""The loop: take a call of steps, tell the hooks, decide, and perhaps save."""

import contextlib
from collections.abc import Mapping
from typing import Any

from meshfit.engine.stepper import Stepper
from meshfit.errors import RunError, UsageError
from meshfit.loop.checkpointing import Saving
from meshfit.loop.decision import Decision
from meshfit.loop.run import Callback, Run
from meshfit.reporting.writers import plain


class Loop:
    """Takes a run's calls, and runs `hooks` in order. A key names its state in a checkpoint."""

    def __init__(
        self,
        run: Run,
        stepper: Stepper,
        decision: Decision,
        hooks: Mapping[str, Callback],
        saving: Saving | None,
    ) -> None:
        self.run, self.decision = run, decision
        self._stepper, self._hooks, self._saving = stepper, list(hooks.values()), saving
        self._keyed = hooks
        self._inherited: Mapping[str, Any] = {}

    def start(self) -> None:
        run = self.run
        for hook in self._hooks:
            hook.on_start(run)
        if any(split in run.metrics for split in run.held_out):  # An evaluation was owed.
            for hook in self._hooks:
                hook.between_calls(run)
            if self._saving:
                self._saving.has_improved(run)
        self.decision.agree()

    def take_call(self) -> bool:
        """Takes steps, up to the next at which anything is due. False if the data has ended."""
        run, stepper = self.run, self._stepper
        due = [self._next_step(hook) for hook in self._hooks]
        save_at = self._next_step(self._saving) if self._saving else run.steps + 1
        until = min(run.steps, save_at, *due)
        if not stepper.advance(until):
            return False
        run.metrics = {}
        if run.step == until:
            stepper.settle()
        for hook, step in zip(self._hooks, due, strict=True):
            if step == run.step:
                hook.on_step(run)
        for hook in self._hooks:
            hook.between_calls(run)
        self.decision.after_call(stepper.is_settled)
        # After the hooks, so that a step's log lines are written before its checkpoint.
        if saving := self._saving:
            saving.saver.check()
            is_best = stepper.is_settled and saving.has_improved(run)
            is_due = is_best or run.step == save_at or self.decision.is_time_to_save
            if is_due and not run.finished:
                self._save(saving)
        return True

    def end(self) -> None:
        self._stepper.settle()
        self.decision.agree()
        for hook in self._hooks:
            hook.on_end(self.run)
        if saving := self._saving:
            saving.has_improved(self.run)
            self._save(saving)
            saving.saver.wait()

    def salvage(self, error: BaseException) -> None:
        """Saves after a bad example or a failing callback, so that the steps before it are kept."""
        with contextlib.suppress(RuntimeError, ValueError):
            self._stepper.settle()  # The guard may have held back steps that are already counted.
            if isinstance(error, Exception) and not isinstance(error, RunError):
                self.save_now()

    def save_now(self, prune: bool = True) -> bool:
        """Saves and waits. False if there is nowhere, or nothing, to save."""
        if not (self._saving and self.run.step):
            return False
        self._save(self._saving, prune)
        self._saving.saver.wait()
        return True

    def _save(self, saving: Saving, prune: bool = True) -> None:
        self._stepper.settle()
        saving.save(self.get_states(), prune)
        self.decision.note_saved()

    def _next_step(self, hook: Callback | Saving) -> int:
        run, step = self.run, hook.next_step(self.run)
        if step is not None and step <= run.step:
            raise UsageError(
                f"{type(hook).__name__}.next_step gave {step} at step {run.step}. Give a later "
                "step, or None."
            )
        return run.steps + 1 if step is None else int(step)

    def get_states(self) -> dict[str, Any]:
        """Each hook's state, and the stored ones of callbacks that this start does not have."""
        states = {**self._inherited, **{key: x.get_state() for key, x in self._keyed.items()}}
        states |= self._saving.get_states() if self._saving else {}
        return {k: plain(x, f"The state of {k}") for k, x in states.items() if x is not None}

    def set_states(self, states: Mapping[str, Any]) -> None:
        self._inherited = states
        for key, hook in self._keyed.items():
            if states.get(key) is not None:
                hook.set_state(states[key])
