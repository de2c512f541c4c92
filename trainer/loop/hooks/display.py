"""A progress bar on a terminal or in a notebook, and plain lines anywhere else."""

import math
import sys
from collections.abc import Mapping
from typing import Any

from meshfit.console import Bar, in_notebook, say
from meshfit.engine.engine import UNKNOWN_STEPS
from meshfit.engine.stepper import Stepper
from meshfit.loop.run import Callback, Run
from meshfit.reporting.writers import SPIKES
from meshfit.step.array_norms import is_norm
from meshfit.units import format_speed


class Display(Callback):
    """Both a hook, to move the bar, and a writer, to print what is logged."""

    def __init__(self, stepper: Stepper, steps: int, batch_size: int) -> None:
        self._stepper, self._batch_size = stepper, batch_size
        self._steps = None if steps == UNKNOWN_STEPS else steps
        self._bar: Bar | None = None
        self._wants_bar = sys.stdout.isatty() or in_notebook()

    def between_calls(self, run: Run) -> None:
        if not (self._wants_bar and run.is_lead):
            return
        stepper = self._stepper
        # Made after the first call, so that compiling does not count against the speed.
        if self._bar is None:
            self._bar = Bar(
                total=self._steps,
                initial=stepper.reported_step,
                file=sys.stdout,
                dynamic_ncols=True,
                bar_format="{percentage:3.0f}%|{bar}| step {n}/{total}{postfix}, {remaining} left"
                if self._steps
                else "step {n}{postfix}",
            )
        if stepper.reported_step > self._bar.n:
            speed = (self._bar.format_dict["rate"] or 0) * self._batch_size
            text = f"loss {stepper.reported_loss:.4g}"
            if speed:
                text += f", {format_speed(speed)}"
            self._bar.set_postfix_str(text, refresh=False)
            self._bar.update(stepper.reported_step - self._bar.n)

    def on_end(self, run: Run) -> None:
        if self._bar is not None:
            self.between_calls(run)
        self.close()

    def write(self, step: int, split: str, values: Mapping[str, Any]) -> None:
        if split == SPIKES or (split == "train" and self._wants_bar):
            return
        shown = {k: v for k, v in values.items() if isinstance(v, int | float | str)}
        if split == "train" and self._stepper.program.config.log_norms:
            shown = {name: value for name, value in shown.items() if not is_norm(name)}
        tail = self._pace(step, values) if split == "train" else []
        if tail:
            del shown["examples_per_second"], shown["data_wait"]
        if parts := [f"{name} {_brief(value)}" for name, value in shown.items()] + tail:
            total = "" if self._steps is None else f"/{self._steps}"
            say("  ".join([f"step {step}{total}", split, *parts]))

    def _pace(self, step: int, values: Mapping[str, Any]) -> list[str]:
        """The speed and the time left, as text. Empty for a line that a callback has logged."""
        speed, wait = values.get("examples_per_second"), values.get("data_wait")
        waits = values.get("data_wait_by_host", [wait])
        numbers = [speed, wait, *waits] if isinstance(waits, list) and waits else [None]
        if not (speed and all(isinstance(x, float) and math.isfinite(x) for x in numbers)):
            return []
        shares = " ".join(f"{x:.0%}" for x in (waits if len(waits) <= 8 else [max(waits)]))
        if self._steps is None:
            return [format_speed(speed), f"data wait {shares}"]
        left = Bar.format_interval((self._steps - step) * self._batch_size / speed)
        return [format_speed(speed), f"data wait {shares}", f"{left} left"]

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _brief(value: float | str) -> str:
    if isinstance(value, float) and math.isfinite(value):
        return f"{value:.4g}"
    return f"{value!r:.80}"  # repr, so that sampled text cannot drive the terminal.
