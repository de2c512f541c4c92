"""Logs the mean of each training metric since the last line, the speed, and skipped spikes."""

import functools
import statistics
import warnings
from typing import Any

from meshfit.checkpoints.record import DATA_KEY
from meshfit.cluster import hosts
from meshfit.cluster.activity import Doing, doing
from meshfit.cluster.hardware import peak_flops
from meshfit.data.mixtures import counts_at
from meshfit.engine.engine import Engine
from meshfit.engine.stepper import Clock, Stepper
from meshfit.loop.decision import Decision
from meshfit.loop.hooks.skipping import log_spike
from meshfit.loop.run import Callback, Run
from meshfit.step import array_norms


class Logging(Callback):
    def __init__(self, engine: Engine, stepper: Stepper, decision: Decision, source: Any) -> None:
        """`source` is the training split, or None in a user's own loop."""
        self.every = engine.config.log_every
        self._engine, self._stepper, self._decision = engine, stepper, decision
        self._source, self._mixture = source, source and source.mixture
        devices = stepper.program.strategy.devices
        peak = peak_flops(devices[0].device_kind)
        # With buckets, the arithmetic varies from step to step.
        self._peak = peak * len(devices) if peak and not (source and source.buckets) else None
        self._named: set[int] = set()

    def on_start(self, run: Run) -> None:
        # Not `between_calls`: a save reads the last reports, and their lines must come before it.
        self._stepper.on_spike = functools.partial(log_spike, self._engine, self._source, run)

    def next_step(self, run: Run) -> int | None:
        return min(super().next_step(run) or run.steps, run.steps)

    def on_step(self, run: Run) -> None:
        if (window := self._stepper.window) and not window.is_empty:
            values = window.values() | self._weight_norms() | self._epochs() | self._speed(run)
            if run.learning_rate_scale != 1:
                values["learning_rate_scale"] = run.learning_rate_scale
            window.clear()
            run.log(values, "train")

    def _weight_norms(self) -> dict[str, float]:
        program = self._stepper.program
        if not program.config.log_norms:
            return {}
        state, replicated = self._engine.progress.state, program.strategy.replicated
        with doing(Doing.DEVICES):
            return array_norms.of_weights(program.spec, state, program.trained, replicated)

    def _epochs(self) -> dict[str, float]:
        if not self._mixture:
            return {}
        progress = self._engine.progress
        counts = counts_at(progress.hooks[DATA_KEY]["mix"], progress.position)
        lengths = self._mixture.lengths
        return {f"epochs/{name}": counts[name] / n for name, n in lengths.items() if n}

    def on_end(self, run: Run) -> None:
        # After a signal the window goes into the checkpoint, and the log reads as if unbroken.
        if not self._decision.signal:
            self.on_step(run)

    def _speed(self, run: Run) -> dict[str, Any]:
        clock, self._stepper.clock = self._stepper.clock, Clock()
        seconds = max(clock.seconds, 1e-9)
        waits = hosts.exchange(round(clock.waiting / seconds, 4))
        rate = clock.steps / seconds
        values = {
            "examples_per_second": round(rate * self._stepper.program.config.batch_size, 1),
            "data_wait": max(waits),
        }
        if self._peak and (survey := self._stepper.survey) and survey.flops:
            values["mfu"] = round(rate * survey.flops / self._peak, 4)
        if len(waits) == 1:
            return values
        straggler = find_straggler(waits) if seconds > 0.1 else None
        if straggler is not None and straggler not in self._named and run.is_lead:
            self._named.add(straggler)
            warnings.warn(
                f"Host {straggler} is a straggler: it waits for data {waits[straggler]:.0%} of the "
                "time, and the others wait for it. Check its storage, or raise loader.workers.",
                stacklevel=1,
            )
        named = {} if straggler is None else {"straggler": straggler}
        return {**values, "data_wait_by_host": waits, **named}

    def get_state(self) -> Any:
        window = self._stepper.window
        if window is None:
            return self._stepper.stored_window
        return window.get_state() if window.has_state else None

    def set_state(self, state: Any) -> None:
        self._stepper.stored_window = state


def find_straggler(waits: list[float]) -> int | None:
    """The host whose share of time waiting for data is far above the others'."""
    slowest = waits.index(max(waits))
    others = statistics.median(waits[:slowest] + waits[slowest + 1 :])
    return slowest if waits[slowest] > max(2 * others, others + 0.2) else None
