"""Sends steps to the devices and reads their reports, a few calls behind so that it never waits."""

import collections
import dataclasses
import functools
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from meshfit.analysis.survey import Survey
from meshfit.cluster import activity
from meshfit.cluster.activity import Doing
from meshfit.data.fields import Fields
from meshfit.engine.engine import Engine
from meshfit.engine.window import Window
from meshfit.errors import NonFiniteError
from meshfit.metrics.mean import add_means
from meshfit.step.reports import Report, Status
from meshfit.step.routes import Call, example_in
from meshfit.step.step import describe_faults
from meshfit.trees import Batch, Example

# Also the guard against a deadlock in jax 0.10 on CPU, at about 16 calls in flight.
MOST_IN_FLIGHT = 4
# A call that takes longer is waited for at once, since work in flight delays a save on SIGTERM.
SLOW_SECONDS = 1.0


@dataclasses.dataclass
class Clock:
    """Time spent stepping, which leaves out compiling and hooks."""

    steps: int = 0
    seconds: float = 0.0
    waiting: float = 0.0  # For data; part of `seconds`.


class SkippedStep(NamedTuple):
    """A step that `skip_spikes` has left out."""

    step: int
    phase: str
    norm: float
    median: float  # Of the phase's recent gradient norms.


class BadStepError(NonFiniteError):
    """The guard has stopped the run, which stands at the step before."""

    def __init__(self, message: str, block: Batch, index: int) -> None:
        """The bad step's batch is at `index` in `block`."""
        super().__init__(message)
        self._block, self._index = block, index

    def block(self) -> Batch:
        """A block of the bad step's batch alone."""
        own = slice(self._index, self._index + 1)
        return jax.tree.map(
            lambda x: jax.jit(lambda x: x[:, own], out_shardings=x.sharding)(x), self._block
        )


class Stepper:
    def __init__(
        self,
        engine: Engine,
        survey: Survey | None,
        fields: Fields,
        blocks: Iterator[tuple[Any, int]],
        per_call: int,
    ) -> None:
        """Takes a run's steps. In a user's own loop, there is no `survey` until the first batch."""
        self.program, self.survey, self.per_call = engine.program, survey, per_call
        self.last_report: Any = None
        self.clock = Clock()
        self.window: Window | None = None  # Made when the first report says what is in it.
        self.stored_window: Any = None  # Its state in the checkpoint, until then.
        self.on_spike: Callable[[SkippedStep], None] | None = None
        self._fields, self._read_by_shapes = fields, dict[object, set[str]]()
        # The last step whose report has been read, and the mean loss of its call.
        self.reported_step, self.reported_loss = engine.progress.step, np.nan
        self._engine = engine
        self._blocks = blocks
        self._block: Any = None
        self._used = self._length = 0
        self._in_flight: collections.deque[tuple[Report, slice, Batch]] = collections.deque()
        self._span = functools.cache(
            lambda *ends: engine.program.replicate(np.array(ends, np.int32))
        )
        self._is_warm = self._is_slow = self._prints = False
        self._compiled: set[Any] = set()
        self._activity = activity.own()

    def advance(self, until: int) -> bool:
        """Makes one call, which goes no further than step `until`. False if the data has ended."""
        began = time.perf_counter()
        if self._used == self._length:
            with jax.profiler.TraceAnnotation("wait for data"):
                self._block, self._length = next(self._blocks, (None, 0))
            self._used = 0
            if not self._length:
                return False
            if self._is_warm:
                self.clock.waiting += time.perf_counter() - began
            if self._fields.has_flaws:
                self._fields.refuse_flaws(self._fields_read(example_in(self._block)))
        step = self._engine.step
        count = min(self._length - self._used, until - step)
        span = slice(self._used, self._used + count)
        ends = self._span(span.start, span.stop) if self.per_call > 1 else None
        shapes = tuple(x.shape for x in jax.tree.leaves(self._block))
        is_new, sent = shapes not in self._compiled, time.perf_counter()
        with self._activity(Doing.COMPILING if is_new else Doing.DEVICES):
            with jax.profiler.StepTraceAnnotation("train", step_num=step + 1):
                self.last_report = self._engine.take_steps(self._block, ends, count)
            self._used += count
            self._in_flight.append((self.last_report, span, self._block))
        if is_new or self._is_slow:
            # Not read yet: hosts may differ in what is slow, and must read at the same calls.
            with self._activity(Doing.DEVICES):
                jax.block_until_ready(self.last_report)
        self._is_slow = is_new  # So that the next call is timed without its compile.
        self._note_wait(time.perf_counter() - sent)
        self._compiled.add(shapes)
        if is_new:
            self._prints = self.program.training_route(example_in(self._block)).prints
        # A call of several steps is long enough to hide the host's work, and delays a signal.
        most = MOST_IN_FLIGHT if self.per_call == 1 else 2
        if self._prints:  # Steps that were sent behind a bad one would print under its number.
            self._read(1)
        elif len(self._in_flight) >= most:
            self._read(most // 2)
        self.clock.steps += count
        if self._is_warm:  # The first call compiles.
            self.clock.seconds += time.perf_counter() - began
        self._is_warm = True
        return True

    def _fields_read(self, example: Example) -> set[str]:
        shapes = tuple(x.shape for x in jax.tree.leaves(example))
        if shapes not in self._read_by_shapes:
            call = Call.of("loss", True, example, self.program.config.batch_size)
            self._read_by_shapes[shapes] = self._engine.analysis.fields_read(call)
        return self._read_by_shapes[shapes]

    def close(self) -> None:
        """Lets go of the batch on the devices, which hooks would otherwise keep alive."""
        self._block = self.last_report = self.on_spike = None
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
            began = time.perf_counter()
            with self._activity(Doing.DEVICES):
                self._add(*self._in_flight.popleft())
            self._note_wait(time.perf_counter() - began)

    def _note_wait(self, seconds: float) -> None:
        self._is_slow |= seconds > SLOW_SECONDS
        self._activity.longest_wait = max(self._activity.longest_wait or 0, seconds)

    def _add(self, report: Report, span: slice, block: Batch) -> None:
        report = report.on_host(span)
        if self.window is None:
            self.window = Window(report.columns)
            if self.stored_window:
                self.window.set_state(self.stored_window)
        rows = report.columns.split(report.values)
        is_sound = rows.status.is_sound
        self.window.add(report, is_sound)
        self.window.note_largest(rows, self.reported_step + 1)
        for row in np.flatnonzero(~is_sound & (rows.status.overflowed == 0)).tolist():
            step, status = self.reported_step + row + 1, Status(*(x[row] for x in rows.status))
            if (phase := int(status.spike)) < 0:
                self._refuse(step, status, block, span.start + row)
            elif self.on_spike:
                name, norm = report.columns.phases[phase], float(rows.grad_norms[row, phase])
                self.on_spike(SkippedStep(step, name, norm, float(status.median)))
        self.reported_step += len(is_sound)
        if rows.ran[is_sound, 0].any():
            (terms, _) = report.columns.entries[0][0].shape
            self.reported_loss = add_means(
                rows.totals[0][is_sound, : 2 * terms].sum(0).reshape(-1, 2)
            )

    def _refuse(self, step: int, status: Status, block: Batch, index: int) -> None:
        faults = describe_faults(status, self.program.phases, self.program.spec.variables)
        what = f"Step {step}: {' and '.join(faults)} became NaN or infinite"
        if not status.halted:
            if jax.process_index() == 0:
                warnings.warn(f"{what}, so the step was skipped.", stacklevel=1)
            return
        # The calls behind this one changed nothing, so the state is that of the step before.
        self._in_flight.clear()
        self._engine.take_back(self._engine.step - step + 1)
        self.reported_step = self._engine.step
        raise BadStepError(what, block, index)
