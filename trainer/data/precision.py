"""Finds float64 data that float32 would ruin, such as timestamps.

JAX works in float32 unless it is told otherwise. That changes ordinary data in the eighth digit,
but values that are close together and far from zero become equal.
"""

from collections.abc import Mapping

import numpy as np

from meshfit import trees

# How much of a split is looked at.
MOST_ROWS, MOST_BYTES = 1024, 2**24
# A column is ruined if rounding moves its values by this share of their range.
_SHARE = 0.01
# Fewer distinct values than this can be close together by chance.
_FEWEST_VALUES = 4
# From here on, float32 skips whole numbers.
_LARGE = 2.0**24


class Sample:
    """Gathers rows of a split's float64 fields, and judges whether float32 would ruin them.

    Attributes:
        ruined: By field, what rounding would do to it, in words.
    """

    def __init__(self) -> None:
        self.ruined: dict[str, str] = {}
        self._columns: dict[str, np.ndarray] = {}
        self._rows = self._judged_rows = 0
        self.is_full = False

    def add(self, fields: Mapping[str, np.ndarray]) -> None:
        """Adds the rows of `fields`, one for each example, and updates `ruined`."""
        for name, array in fields.items():
            new = array.reshape(len(array), array.size // len(array))[:MOST_ROWS]
            old = self._columns.get(name, new[:0])
            width = min(new.shape[1], old.shape[1])  # Buckets differ in length.
            self._columns[name] = np.concatenate([old[:, :width], new[:, :width]])
        self._rows = max(map(len, self._columns.values()), default=MOST_ROWS)
        self.is_full = self._rows >= MOST_ROWS or trees.total_bytes(self._columns) > MOST_BYTES
        if self.is_full or self._rows >= 2 * self._judged_rows:
            self._judged_rows = self._rows
            with np.errstate(all="ignore"):
                # A stand-in for missing values, such as 0, must not widen a timestamp's range.
                large = {n: np.where(abs(x) >= _LARGE, x, np.nan) for n, x in self._columns.items()}
                self.ruined = _within_examples(self._columns) | _across_examples(large)
                self.ruined |= _across_examples(self._columns)
        if self.is_full:
            self.close()

    def close(self) -> None:
        """Takes no more rows."""
        self.is_full, self._columns = True, {}


def _error(values: np.ndarray) -> np.ndarray:
    return np.abs(values - values.astype(np.float32))


def _across_examples(fields: Mapping[str, np.ndarray]) -> dict[str, str]:
    """The fields with a column whose range is so small that float32's rounding shows."""
    ruined = {}
    for name, columns in fields.items():
        spans = np.fmax.reduce(columns) - np.fmin.reduce(columns)
        error = np.fmax.reduce(_error(columns))
        # Float64's own rounding is no variation.
        largest = np.fmax.reduce(np.abs(columns))
        varies = spans > 2**-46 * largest
        varies &= ~((largest > 0.999) & (largest <= 1))  # Nor is that of saturated probabilities.
        for column in columns.T[varies & (error > _SHARE * spans)][:64]:
            if len(values := np.unique(column[np.isfinite(column)])) >= _FEWEST_VALUES:
                ruined[name] = (
                    f"its values from {values[0]:.15g} to {values[-1]:.15g} would move by up to "
                    f"{_error(values).max():.2g} in float32"
                )
                break
    return ruined


def _within_examples(fields: Mapping[str, np.ndarray]) -> dict[str, str]:
    """The fields where float32 spoils the gap between large values, as from start to end time."""
    large = {n: x[:, (np.abs(x) >= _LARGE).mean(0) > 0.5] for n, x in fields.items()}
    owners = [name for name, columns in large.items() for _ in range(columns.shape[1])]
    if len(owners) < 2:
        return {}
    values = np.concatenate(list(large.values()), axis=1)
    gaps, rounded = np.diff(values), np.diff(values.astype(np.float32).astype(np.float64))
    differ, spoiled = (gaps != 0).sum(0), (np.abs(rounded - gaps) > _SHARE * np.abs(gaps)).sum(0)
    return {
        name: "its values differ too little from others of the same example for float32 to tell"
        for i in np.flatnonzero((differ >= _FEWEST_VALUES) & (2 * spoiled > differ))
        for name in owners[i : i + 2]
    }
