"""What steps report: one row of numbers each, so that one transfer serves them all."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from meshfit.metrics.totals import Entry, Totals


class Outcome(NamedTuple):
    """Of one phase. All zeros in a step where it is not due."""

    totals: Totals
    ran: Any
    grad_norm: Any
    faults: Any  # A flag for each gradient and each variable.


class Status(NamedTuple):
    fault: Any  # The first gradient or variable that is not finite, over all phases, or -1.
    bad_loss: Any  # The first phase whose loss is not finite, or -1.
    halted: Any


class Columns(NamedTuple):
    """Where the numbers are in a row. Each tuple has an item for each phase."""

    phases: tuple[str, ...]
    entries: tuple[tuple[Entry, ...], ...]
    rates: tuple[tuple[str, ...], ...]

    def split(self, rows: Any) -> tuple[Any, Any, Any, Any, Status]:
        """The totals, whether each phase ran, its gradient's norm, the rates and the status."""
        sizes = [len(self.phases)] * 2 + [sum(map(len, self.rates)), len(Status._fields)]
        start = rows.shape[1] - sum(sizes)
        parts = [rows[:, :start], *(rows[:, start : (start := start + n)] for n in sizes)]
        return parts[0], parts[1], parts[2], parts[3], Status(*parts[4].T)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Report:
    values: jax.Array
    columns: Columns = dataclasses.field(metadata={"static": True})


def pack(outcomes: dict[str, Outcome], rates: Sequence[dict[str, Any]], status: Status) -> Report:
    each = list(outcomes.values())
    numbers = [
        *(outcome.ran for outcome in each),
        *(outcome.grad_norm for outcome in each),
        *(rate for own in rates for rate in own.values()),
        *status,
    ]
    totals = [outcome.totals.values for outcome in each]
    entries = tuple(outcome.totals.entries for outcome in each)
    return Report(
        jnp.concatenate([*totals, jnp.array(numbers, totals[0].dtype)]),
        Columns(tuple(outcomes), entries, tuple(map(tuple, rates))),
    )
