"""Adds up the reports of steps, and turns the sums into the values of a log line."""

import base64
import functools
import io
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from meshfit.metrics.totals import Accumulator
from meshfit.step.phases import prefixed
from meshfit.step.reports import Columns, Report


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

    def add(self, report: Report, counts: np.ndarray) -> None:
        """Adds the steps of a report, on the host, for which `counts` is true."""
        row = self._columns.split(report.values)
        for phase, metrics in enumerate(self._metrics):
            steps = np.flatnonzero(counts & (row.ran[:, phase] > 0))
            if len(steps):
                own = {name: report.collected[name] for name in metrics.collections}
                collected = jax.tree.map(lambda x, steps=steps: np.concatenate(x[steps]), own)
                metrics.add(row.totals[phase][steps].sum(0), collected)
        self._steps += row.ran[counts].sum(0)
        self._grad_norms += row.grad_norms[counts].sum(0)
        self._rates = row.rates[-1]

    @property
    def is_empty(self) -> bool:
        return not np.any(self._steps)

    def values(self) -> dict[str, Any]:
        """The values of a log line. A phase that has not run gives none."""
        values: dict[str, Any] = {}
        rates = iter(self._rates)
        for i, (phase, _, names) in enumerate(zip(*self._columns, strict=True)):
            known = list(zip(names, rates, strict=False))
            if self._steps[i]:
                values |= self._metrics[i].values()
                values[prefixed(phase, "grad_norm")] = float(self._grad_norms[i] / self._steps[i])
                for name, rate in known:
                    values.setdefault(prefixed(phase, name), float(rate))
        return values

    def _signature(self) -> list[list[Any]]:
        return [[x.name, *x.shape] for entries in self._columns.entries for x in entries]

    def get_state(self) -> list[Any]:
        """The sums so far, for a checkpoint, so that the log reads as if it had not stopped."""
        totals = np.concatenate([metrics.totals for metrics in self._metrics])
        collected = {
            name: [_encode(array) for array in collection.arrays()]
            for metrics in self._metrics
            for name, collection in metrics.collections.items()
        }
        return [self._signature(), totals, self._steps, self._grad_norms, collected]

    def set_state(self, state: list[Any]) -> None:
        """Takes back what `get_state` gave, unless the loss now has other metrics."""
        signature, totals, steps, grad_norms, *collected = state
        if signature != self._signature():
            return
        self._steps, self._grad_norms = np.array([steps, grad_norms], float).reshape(2, -1)
        ends = np.cumsum([len(metrics.totals) for metrics in self._metrics])
        for metrics, own, count in zip(
            self._metrics, np.split(np.array(totals), ends[:-1]), self._steps, strict=True
        ):
            if count:
                metrics.add(own, jax.tree.map(_decode, dict(*collected)))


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
