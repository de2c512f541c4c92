"""Adds up the reports of steps, and turns the sums into the values of a log line."""

import base64
import functools
import io
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from meshfit.metrics.totals import Accumulator
from meshfit.step.phases import prefixed
from meshfit.step.reports import Columns, Report, Rows


class Window:
    """The steps since the last log line. Each of its lists has an item for each phase."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self.clear()

    def clear(self) -> None:
        columns = self._columns
        self._metrics = [Accumulator(entries, is_for_log=True) for entries in columns.entries]
        self._steps, self._grad_norms = np.zeros((2, len(columns.phases)))
        self._rates: Any = ()
        # The largest gradient norm, and its step.
        self._largest: list[tuple[float, int] | None] = [None] * len(columns.phases)
        self._overflow_step = (
            0  # The last that float16's loss scale left out, whose norm is unknown.
        )
        # The arrays' norms have counts of their own, since a resume may turn them on.
        self._norms = [np.zeros(len(names)) for names in columns.norms]
        self._norm_steps = np.zeros(len(columns.phases))

    def add(self, report: Report, counts: np.ndarray) -> None:
        """Adds the steps of a report, on the host, for which `counts` is true."""
        row = self._columns.split(report.values)
        for phase, metrics in enumerate(self._metrics):
            steps = np.flatnonzero(counts & (row.ran[:, phase] > 0))
            if len(steps):
                own = {name: report.collected[name] for name in metrics.collections}
                collected = jax.tree.map(lambda x, steps=steps: np.concatenate(x[steps]), own)
                metrics.add(row.totals[phase][steps].sum(0), collected)
                self._norms[phase] += row.norms[phase][steps].sum(0)
                self._norm_steps[phase] += len(steps)
        self._steps += row.ran[counts].sum(0)
        self._grad_norms += row.grad_norms[counts].sum(0)
        self._rates = row.rates[-1]

    def note_largest(self, rows: Rows, first_step: int) -> None:
        """Takes note of the largest gradient norm in some steps, be it that of a skipped spike."""
        is_sound = rows.status.is_sound
        if len(overflows := np.flatnonzero(rows.status.overflowed)):
            self._overflow_step = first_step + int(overflows[-1])
        for phase, before in enumerate(self._largest):
            counts = (is_sound & (rows.ran[:, phase] > 0)) | (rows.status.spike == phase)
            norms = np.where(counts, rows.grad_norms[:, phase], -1)
            if (norm := float(norms.max())) > (before[0] if before else -1):
                self._largest[phase] = norm, first_step + int(norms.argmax())

    @property
    def is_empty(self) -> bool:
        """Whether it has no step to make a line of."""
        return not np.any(self._steps)

    @property
    def has_state(self) -> bool:
        return not self.is_empty or any(self._largest) or bool(self._overflow_step)

    def values(self) -> dict[str, Any]:
        """The values of a log line. A phase that has not run gives none."""
        values: dict[str, Any] = {}
        rates = iter(self._rates)
        for i, phase in enumerate(self._columns.phases):
            known = list(zip(self._columns.rates[i], rates, strict=False))
            if self._steps[i]:
                values |= self._metrics[i].values()
                values[prefixed(phase, "grad_norm")] = float(self._grad_norms[i] / self._steps[i])
            if largest := self._largest[i]:
                values.setdefault(prefixed(phase, "grad_norm_max"), largest[0])
                values.setdefault(prefixed(phase, "grad_norm_max_step"), largest[1])
            for name, rate in known if self._steps[i] else ():
                values.setdefault(prefixed(phase, name), float(rate))
        if self._overflow_step:
            values.setdefault("overflow_step", self._overflow_step)
        for i in np.flatnonzero(self._norm_steps).tolist():
            means = (self._norms[i] / self._norm_steps[i]).tolist()
            for name, mean in zip(self._columns.norms[i], means, strict=True):
                values.setdefault(name, mean)
        return values

    def _signature(self) -> list[list[Any]]:
        return [[x.name, *x.shape] for entries in self._columns.entries for x in entries]

    def _norms_signature(self) -> int:
        return zlib.crc32(repr(self._columns.norms).encode())

    def get_state(self) -> list[Any]:
        """The sums so far, for a checkpoint, so that the log reads as if it had not stopped."""
        totals = np.concatenate([metrics.totals for metrics in self._metrics])
        collected = {
            name: [_encode(array) for array in collection.arrays()]
            for metrics in self._metrics
            for name, collection in metrics.collections.items()
        }
        later = {
            "largest": self._largest,
            "overflow": self._overflow_step,
            "norms": [self._norms_signature(), self._norm_steps, self._norms],
        }
        return [self._signature(), totals, self._steps, self._grad_norms, collected, later]

    def set_state(self, state: list[Any]) -> None:
        """Takes back what `get_state` gave, unless the loss now has other metrics."""
        # Earlier versions stored only the first four items, or five.
        padded: list[Any] = [*state, {}, {}]
        signature, totals, steps, grad_norms, collected, later = padded[:6]
        if signature != self._signature():
            return
        self._steps, self._grad_norms = np.array([steps, grad_norms], float).reshape(2, -1)
        ends = np.cumsum([len(metrics.totals) for metrics in self._metrics])
        for metrics, own, count in zip(
            self._metrics, np.split(np.array(totals), ends[:-1]), self._steps, strict=True
        ):
            if count:
                metrics.add(own, jax.tree.map(_decode, collected))
        if later:
            self._largest = [pair and (pair[0], pair[1]) for pair in later["largest"]]
            self._overflow_step = later["overflow"]
            names, counts, sums = later["norms"]
            if names == self._norms_signature():
                self._norm_steps = np.array(counts, float)
                self._norms = [np.array(own, float) for own in sums]


def _encode(array: np.ndarray) -> str:
    np.save(file := io.BytesIO(), array)
    return base64.b64encode(file.getvalue()).decode()


def _decode(text: str) -> np.ndarray:
    return np.load(io.BytesIO(base64.b64decode(text)))


class StepMetrics(Mapping[str, Any]):
    """What `train_on` returns. It waits for the devices when it is first read."""

    def __init__(self, report: Report) -> None:
        self._report = report

    @functools.cached_property
    def _values(self) -> dict[str, Any]:
        window = Window(self._report.columns)
        window.add(self._report.on_host(slice(1)), np.ones(1, bool))
        return window.values()

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)
