"""What steps report: one row of numbers each, so that one transfer serves them all."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from meshfit.metrics.totals import Collected, Entry, Totals


class Outcome(NamedTuple):
    """What one phase of a step came to. All zeros in a step where it is not due."""

    totals: Totals
    collected: Collected
    ran: jax.Array
    grad_norm: jax.Array
    faults: jax.Array  # A flag for each gradient and each variable.


class Status(NamedTuple):
    """What the non-finite guard found in a step."""

    fault: Any  # The first gradient or variable that is not finite, over all phases, or -1.
    bad_loss: Any  # The first phase whose loss is not finite, or -1.
    halted: Any
    overflowed: Any  # Whether the fault is only that the loss scale was too large.

    @property
    def is_sound(self) -> Any:
        return (self.bad_loss < 0) & (self.fault < 0) & (self.halted == 0)


class Rows(NamedTuple):
    """The numbers of some steps. Each array has a row for each step."""

    totals: list[np.ndarray]  # By phase.
    ran: np.ndarray  # This and the next have a column for each phase.
    grad_norms: np.ndarray
    rates: np.ndarray
    status: Status


class Columns(NamedTuple):
    """Where the numbers are in a row. Each tuple has an item for each phase."""

    phases: tuple[str, ...]
    entries: tuple[tuple[Entry, ...], ...]
    rates: tuple[tuple[str, ...], ...]

    def split(self, values: Any) -> Rows:
        sizes = [sum(math.prod(entry.shape) for entry in own) for own in self.entries]
        sizes += [len(self.phases), len(self.phases), sum(map(len, self.rates))]
        *totals, ran, grad_norms, rates, status = np.split(values, np.cumsum(sizes), axis=1)
        return Rows(totals, ran, grad_norms, rates, Status(*status.T))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Report:
    """Of one step. For a call of several, each array gains a first axis of steps."""

    values: Any
    collected: dict[str, list[Any]]
    columns: Columns = dataclasses.field(metadata={"static": True})

    def on_host(self, steps: slice) -> "Report":
        """Waits for the devices, and gives these steps in NumPy, with the numbers in float64."""
        found = jax.tree.map(lambda x: np.asarray(x)[steps], jax.device_get(self))
        return dataclasses.replace(found, values=found.values.astype(np.float64))


def pack(outcomes: dict[str, Outcome], rates: Sequence[dict[str, Any]], status: Status) -> Report:
    """One step's report, from the outcome and the learning rates of each phase."""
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
        {name: arrays for outcome in each for name, arrays in outcome.collected.items()},
        Columns(tuple(outcomes), entries, tuple(map(tuple, rates))),
    )
