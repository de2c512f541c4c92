"""What `meshfit.debug` returns, and how it prints."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from meshfit.errors import some_of
from meshfit.step.phases import ONLY
from meshfit.units import format_table

Name = int | str  # Of an example: its index, with its part's name if it is in a mixture.
_MOST_LOSSES, _MOST_EXAMPLES = 5, 16


class Examples(NamedTuple):
    """What the rows of a step's batch are called."""

    names: Sequence[Name]
    wording: str  # Such as "at index {} of 'train'".

    def describe(self, names: Sequence[Name]) -> str:
        """Some of its examples, as "the examples at index 3, 17 of 'train'"."""
        if len(names) == len(self.names) > 1:
            return "every example"
        noun = "example" if len(names) == 1 else "examples"
        return f"the {noun} {self.wording.format(some_of(names, _MOST_EXAMPLES))}"


class Sizes(NamedTuple):
    """How large the values of an array are. The first two are of the finite ones."""

    rms: float
    largest: float
    not_finite: int

    @classmethod
    def of(cls, records: Sequence[np.ndarray], scale: float = 1) -> "Sizes | None":
        """From records of `recording.sizes`, each for some of the array. None if it was empty."""
        count, bad, largest, squares = np.concatenate([np.zeros((0, 4)), *records]).T
        if not count.sum() + bad.sum():
            return None
        rms = math.sqrt((squares * largest**2).sum() / max(count.sum(), 1))
        return cls(rms / scale, float(largest.max()) / scale, int(bad.sum()))


class ModuleRow(NamedTuple):
    """One module in one phase of a step.

    Attributes:
        output: What its calls returned.
        cotangent: The loss's gradient with respect to that. None if none reaches it.
        grad_norm: The norm of the gradient of its trained parameters, if it has any.
    """

    phase: str
    path: str
    output: Sizes
    cotangent: Sizes | None = None
    grad_norm: float | None = None


@dataclasses.dataclass(frozen=True)
class Fault:
    """A step's first value that was not finite and reached a loss, a gradient or a variable."""

    text: str
    culprit: str | None = None
    line: str | None = None
    operation: str | None = None
    examples: Sequence[Name] = ()


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    """What `meshfit.debug` found in one step. Print it, or read its attributes.

    Attributes:
        step: The step's number, as in the log.
        losses: The loss of each phase that ran. Without phases, its key is "".
        modules: The table of activations and gradients.
        example_losses: By phase, (example, loss) pairs from the largest loss down.
        notes: Anything else that it found.
    """

    step: int
    batch: Examples
    fault: Fault | None
    losses: dict[str, float]
    modules: Sequence[ModuleRow]
    example_losses: dict[str, list[tuple[Name, float]]] = dataclasses.field(default_factory=dict)
    notes: Sequence[str] = ()

    @property
    def ok(self) -> bool:
        """Whether the losses, the gradients and the model's variables are all finite."""
        return self.fault is None

    @property
    def culprit(self) -> str | None:
        """The path of the module where the fault began: "" for the model, None outside it."""
        return self.fault.culprit if self.fault else None

    @property
    def line(self) -> str | None:
        """Where the fault began in the user's code, as "file:number"."""
        return self.fault.line if self.fault else None

    @property
    def operation(self) -> str | None:
        """The operation that began the fault, such as "log"."""
        return self.fault.operation if self.fault else None

    @property
    def examples(self) -> list[Name]:
        """The examples that the fault began in. Empty if it began in none, as in a weight."""
        return list(self.fault.examples) if self.fault else []

    @property
    def headline(self) -> str:
        return f"Step {self.step}: {self.fault.text if self.fault else 'no NaN or infinity.'}"

    def __repr__(self) -> str:
        parts = ["\n".join([self.headline, *self.notes])]
        for phase, loss in self.losses.items():
            parts.append(f"The loss{within(phase)} is {loss:.6g}.")
            if rows := [_cells(row) for row in self.modules if row.phase == phase]:
                heads = "module", "output rms", "largest", "gradient rms", "parameters' gradient"
                width = 5 if any(row[3] or row[4] for row in rows) else 3
                parts.append(format_table([row[:width] for row in (heads, *rows)]))
            if pairs := self.example_losses.get(phase):
                # BatchNorm spreads one example's NaN over all.
                pairs = sorted(
                    pairs, key=lambda x: math.isfinite(x[1]) or x[0] not in self.examples
                )
                cells = [(str(name), f"{x:.4g}") for name, x in pairs[:_MOST_LOSSES]]
                median = np.median([x for _, x in pairs if math.isfinite(x)] or [math.nan])
                top = f"example {self.batch.wording.format('N')}", "loss"
                parts.append(format_table([top, *cells, ("the median", f"{median:.4g}")]))
        # A long table would scroll the result out of sight.
        return "\n\n".join([*parts, self.headline] if len(self.modules) > 30 else parts)


def within(phase: str) -> str:
    return "" if phase == ONLY else f" in phase {phase!r}"


def describe_module(path: str) -> str:
    return path or "the model's own code"


def _cells(row: ModuleRow) -> tuple[str, ...]:
    def rms(sizes: Sizes | None) -> str:
        if sizes is None:
            return ""
        return f"{sizes.not_finite:,} not finite" if sizes.not_finite else f"{sizes.rms:.3g}"

    norm = "" if row.grad_norm is None else f"{row.grad_norm:.3g}"
    largest = f"{row.output.largest:.3g}" if row.output.largest or not row.output.not_finite else ""
    return row.path or "(model)", rms(row.output), largest, rms(row.cotangent), norm
