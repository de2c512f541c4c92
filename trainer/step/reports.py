"""What steps report: one row of numbers each, so that one transfer serves them all."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from meshfit.metrics.totals import Collected, Entry, Totals
from meshfit.model.spec import Arrays


class Outcome(NamedTuple):
    """What one phase of a step came to. All zeros in a step where it is not due."""

    totals: Totals
    collected: Collected
    ran: jax.Array
    grad_norm: jax.Array
    faults: jax.Array  # A flag for each gradient and each variable.
    grad_norms: Arrays  # Each gradient's `array_norms.by_layer`, under `log_norms`.


class Status(NamedTuple):
    """What the guard found in a step."""

    fault: Any  # The first gradient or variable that is not finite, over all phases, or -1.
    bad_loss: Any  # The first phase whose loss is not finite, or -1.
    halted: Any
    overflowed: Any  # Whether the fault is only that the loss scale was too large.
    spike: Any = -1  # The phase whose gradient norm had the step skipped, or -1.
    median: Any = 0  # Of that phase's recent norms.

    @property
    def is_sound(self) -> Any:
        return (self.bad_loss < 0) & (self.fault < 0) & (self.halted == 0) & (self.spike < 0)


class Rows(NamedTuple):
    """The numbers of some steps. Each array has a row for each step."""

    totals: list[np.ndarray]  # By phase.
    ran: np.ndarray  # This and the next have a column for each phase.
    grad_norms: np.ndarray
    rates: np.ndarray
    norms: list[np.ndarray]  # By phase, a column for each name of `Columns.norms`.
    status: Status


class Columns(NamedTuple):
    """Where the numbers are in a row. Each tuple has an item for each phase."""

    phases: tuple[str, ...]
    entries: tuple[tuple[Entry, ...], ...]
    rates: tuple[tuple[str, ...], ...]
    norms: tuple[tuple[str, ...], ...]  # Empty unless `log_norms` is set.

    def split(self, values: Any) -> Rows:
        sizes = [sum(math.prod(entry.shape) for entry in own) for own in self.entries]
        count = len(self.phases)
        sizes += [*map(len, self.norms), count, count, sum(map(len, self.rates))]
        *parts, ran, grad_norms, rates, status = np.split(values, np.cumsum(sizes), axis=1)
        return Rows(parts[:count], ran, grad_norms, rates, parts[count:], Status(*status.T))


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


def pack(
    outcomes: dict[str, Outcome],
    rates: Sequence[dict[str, Any]],
    norms: dict[str, tuple[tuple[str, ...], jax.Array]],
    status: Status,
) -> Report:
    """One step's report, from the outcome, the learning rates and any named norms of each phase."""
    each = list(outcomes.values())
    numbers = [
        *(outcome.ran for outcome in each),
        *(outcome.grad_norm for outcome in each),
        *(rate for own in rates for rate in own.values()),
        *status,
    ]
    vectors = [*(outcome.totals.values for outcome in each), *(x for _, x in norms.values())]
    names = tuple(norms[phase][0] if norms else () for phase in outcomes)
    entries = tuple(outcome.totals.entries for outcome in each)
    return Report(
        jnp.concatenate([*vectors, jnp.array(numbers, vectors[0].dtype)]),
        {name: arrays for outcome in each for name, arrays in outcome.collected.items()},
        Columns(tuple(outcomes), entries, tuple(map(tuple, rates)), names),
    )
