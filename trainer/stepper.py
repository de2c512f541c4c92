"""Sends steps to the devices and reads their reports, a few calls behind so that it never waits."""

import collections
import dataclasses
import functools
import time
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from meshfit import totals
from meshfit.configs.errors import RunError
from meshfit.program import Program
from meshfit.state import State
from meshfit.step import Status

# Also the guard against a deadlock in jax 0.10 on CPU, at about 16 calls in flight.
MOST_IN_FLIGHT = 4


@dataclasses.dataclass
class Progress:
    """A state, and where the run stands at it."""

    state: State
    step: int = 0
    position: int = 0  # Examples consumed.
    hooks: dict[str, Any] = dataclasses.field(default_factory=dict)
    saved_step: int | None = None
    config: dict[str, Any] | None = None  # As saved, that of the last training.


@dataclasses.dataclass
class Window:
    """The steps since the last log line."""

    totals: Any = 0.0
    steps: int = 0
    grad_norms: float = 0.0
    learning_rate: float = np.nan


@dataclasses.dataclass
class Clock:
    """Time spent stepping, which leaves out compiling and hooks."""

    steps: int = 0
    seconds: float = 0.0
    waiting: float = 0.0  # For data; part of `seconds`.


class Stepper:
    def __init__(
        self, program: Program, progress: Progress, blocks: Iterator[tuple[Any, int]], per_call: int
    ) -> None:
        self.program, self.progress, self.per_call = program, progress, per_call
        self.window, self.clock = Window(), Clock()
        self.entries: tuple[totals.Entry, ...] = ()
        # The last step whose report has been read, and the mean loss of its call.
        self.reported_step, self.reported_loss = progress.step, np.nan
        self._blocks = blocks
        self._block: Any = None
        self._used = self._length = 0
        self._in_flight: collections.deque[tuple[totals.Totals, slice]] = collections.deque()
        self._span = functools.cache(lambda *ends: program.replicate(np.array(ends, np.int32)))
        self._is_warm = False

    def advance(self, until: int) -> bool:
        """Makes one call, which goes no further than step `until`. False if the data has ended."""
        began = time.perf_counter()
        if self._used == self._length:
            with jax.profiler.TraceAnnotation("wait for data"):
                self._block, self._length = next(self._blocks, (None, 0))
            self._used = 0
            if not self._length:
                return False
            self.clock.waiting += (time.perf_counter() - began) * self._is_warm
        progress = self.progress
        count = min(self._length - self._used, until - progress.step)
        span = slice(self._used, self._used + count)
        ends = self._span(span.start, span.stop) if self.per_call > 1 else None
        with jax.profiler.StepTraceAnnotation("train", step_num=progress.step + 1):
            progress.state, report = self.program.train(progress.state, self._block, ends)
        progress.step += count
        progress.position += count * self.program.config.batch_size
        self._used += count
        self._in_flight.append((report, span))
        # A call of several steps is long enough to hide the host's work, and delays a signal.
        most = MOST_IN_FLIGHT if self.per_call == 1 else 2
        if len(self._in_flight) >= most:
            self._read(most // 2)
        self.clock.steps += count
        self.clock.seconds += (time.perf_counter() - began) * self._is_warm
        self._is_warm = True
        return True

    def close(self) -> None:
        """Lets go of the batch on the devices, which hooks would otherwise keep alive."""
        self._block = None
        self._in_flight.clear()
        self._span.cache_clear()

    @property
    def is_settled(self) -> bool:
        return not self._in_flight

    def settle(self) -> None:
        """Waits for every step that was sent. Raises if the guard stopped one of them."""
        began = time.perf_counter()
        self._read(len(self._in_flight))
        self.clock.seconds += time.perf_counter() - began

    def _read(self, calls: int) -> None:
        for _ in range(calls):
            report, span = self._in_flight.popleft()
            self.entries = report.entries
            rows = jax.device_get(report.values)[span].astype(np.float64)
            sums, status = rows[:, : -len(Status._fields)], Status(*rows.T[-len(Status._fields) :])
            good = (status.bad_loss == 0) & (status.bad_array < 0)
            for row in (~good).nonzero()[0]:
                self._refuse(self.reported_step + row + 1, Status(*(x[row] for x in status)))
            window, total = self.window, sums[good].sum(0)
            window.totals = window.totals + total
            window.steps += int(good.sum())
            window.grad_norms += status.grad_norm[good].sum()
            window.learning_rate = status.learning_rate[-1]
            self.reported_step += len(rows)
            self.reported_loss = totals.finish(self.entries[:1], total)["loss"]

    def _refuse(self, step: int, status: Status) -> None:
        faults = ["the loss"] * int(status.bad_loss)
        if status.bad_array >= 0:
            faults.append(self.program.step.guarded[int(status.bad_array)])
        what = f"Step {step}: {' and '.join(faults)} became NaN or infinite"
        if not status.halted:
            if jax.process_index() == 0:
                warnings.warn(f"{what}, so the step was skipped.", stacklevel=1)
            return
        # The calls behind this one changed nothing, so the state is that of the step before.
        progress, config = self.progress, self.program.config
        self._in_flight.clear()
        jax.block_until_ready(progress.state)
        progress.position -= (progress.step - int(step) + 1) * config.batch_size
        progress.step = int(step) - 1
        progress.state = dataclasses.replace(progress.state, halted=self.program.replicate(False))
        raise RunError(
            f"{what}. The weights are those of step {step - 1}, and no checkpoint is affected. "
            "Lower optimizer.learning_rate, set optimizer.clip_norm, check the data, or raise "
            f"skip_nonfinite (now {config.skip_nonfinite}) to skip such steps."
        )
