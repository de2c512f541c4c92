"""Adds up the reports of steps, and turns the sums into the values of a log line."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from meshfit.metrics import totals
from meshfit.step.phases import prefixed
from meshfit.step.reports import Columns, Report


@dataclasses.dataclass(frozen=True)
class Window:
    """`steps` and `grad_norms` have a number for each phase."""

    totals: Any = 0.0
    steps: Any = 0
    grad_norms: Any = 0.0
    rates: Any = ()
    signature: Any = None  # The names and shapes of the totals, for a resume to compare.

    @classmethod
    def of(cls, columns: Columns, rows: np.ndarray) -> tuple["Window", np.ndarray]:
        """Also gives a flag for each step that the guard held back, and so is left out."""
        sums, ran, norms, rates, status = columns.split(rows)
        good = (status.bad_loss < 0) & (status.fault < 0) & (status.halted == 0)
        return cls(sums[good].sum(0), ran[good].sum(0), norms[good].sum(0), rates[-1]), ~good

    def __add__(self, later: "Window") -> "Window":
        norms = self.grad_norms + later.grad_norms
        sums = self.totals + later.totals, self.steps + later.steps, norms
        return Window(*sums, later.rates, self.signature)

    @property
    def is_empty(self) -> bool:
        return not np.any(self.steps)

    def values(self, columns: Columns) -> dict[str, Any]:
        """A phase that has not run has none."""
        values: dict[str, Any] = {}
        start, rates = 0, iter(self.rates)
        for i, (phase, entries, names) in enumerate(zip(*columns, strict=True)):
            own = self.totals[start : (start := start + sum(math.prod(e.shape) for e in entries))]
            known = list(zip(names, rates, strict=False))
            if self.steps[i]:
                values |= totals.finish(entries, own)
                values[prefixed(phase, "grad_norm")] = float(self.grad_norms[i] / self.steps[i])
                for name, rate in known:
                    values.setdefault(prefixed(phase, name), float(rate))
        return values


class StepMetrics(Mapping[str, Any]):
    """What `train_on` returns. It waits for the devices when it is first read."""

    def __init__(self, report: Report) -> None:
        self._report = report

    @functools.cached_property
    def _values(self) -> dict[str, Any]:
        columns = self._report.columns
        sums, ran, norms, rates, _ = columns.split(
            jax.device_get(self._report.values).astype(float)
        )
        return Window(sums[0], ran[0], norms[0], rates[0]).values(columns)

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)
