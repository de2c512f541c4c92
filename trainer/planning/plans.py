"""The planner's answer."""

import dataclasses
import shlex
from typing import Any

from meshfit.strategies.layouts import Layout, Widths
from meshfit.units import format_bytes, format_table


@dataclasses.dataclass
class Candidate:
    """One way to run. Bytes are per device, and traffic is per step."""

    way: Layout
    microbatches: int
    remat: tuple[str, ...]
    parameter_bytes: int
    optimizer_bytes: int
    state_bytes: int  # Those two and the rest of the state; exact.
    gradient_bytes: int
    activation_bytes: int  # Everything else at the peak.
    traffic_bytes: int
    peak_bytes: int = 0
    fits: bool = False
    source: str = "estimate"  # Or "compiled".
    recommended: bool = False

    @property
    def strategy(self) -> str:
        return self.way.name

    @property
    def layout(self) -> str:
        return str(self.way)

    def __getattr__(self, width: str) -> int:
        """`replicas`, `tensor` and any other width."""
        if width not in vars(Widths()):
            raise AttributeError(width)
        return getattr(self.way.widths, width)

    def to_json(self) -> dict[str, Any]:
        rest = {name: value for name, value in vars(self).items() if name != "way"}
        return {"strategy": self.strategy, **vars(self.way.widths), **rest}


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """Print it, or read `candidates` and `best`."""

    candidates: list[Candidate]
    devices: str
    memory: int
    compiler: str
    # The config keys to change, to run `best`.
    overrides: dict[str, Any]
    # If nothing fits: about how many devices would, or None if no number would.
    devices_needed: int | None
    # Whether `memory` is all of a GPU's, of which JAX takes three quarters unless it is told to.
    is_whole_card: bool = False

    @property
    def best(self) -> Candidate | None:
        return next((c for c in self.candidates if c.recommended), None)

    def to_json(self) -> list[dict[str, Any]]:
        shared = {"memory_bytes": self.memory, "compiler": self.compiler}
        return [candidate.to_json() | shared for candidate in self.candidates]

    def __repr__(self) -> str:
        header = (
            "strategy micro remat params optimizer gradients activations peak traffic fits source"
        )
        rows = [tuple(header.split())]
        settled: set[Any] = set()
        for c in sorted(
            self.candidates, key=lambda c: (-c.state_bytes, c.layout, c.remat, c.microbatches)
        ):
            # More microbatches are of no interest once it fits, or if the state alone does not.
            if not {c.layout, (c.layout, c.remat)} & settled or c.source == "compiled":
                sizes = (
                    c.parameter_bytes,
                    c.optimizer_bytes,
                    c.gradient_bytes,
                    c.activation_bytes,
                    c.peak_bytes,
                    c.traffic_bytes,
                )
                fits = "yes *" if c.recommended else "yes" if c.fits else "no"
                rows.append(
                    (
                        c.layout,
                        str(c.microbatches),
                        ",".join(c.remat) or "-",
                        *map(format_bytes, sizes),
                        fits,
                        c.source,
                    )
                )
            if c.state_bytes > self.memory or c.fits:
                settled.add((c.layout, c.remat) if c.fits else c.layout)
        head = (
            f"{self.devices}, {format_bytes(self.memory)} each. Bytes per device; traffic per step."
        )
        lines = [head, "", format_table(rows), "", f"Compiler: {self.compiler}"]
        if self.is_whole_card and self.best and self.best.peak_bytes > 0.75 * self.memory:
            lines.append("JAX takes 75% of a GPU by default: set XLA_CLIENT_MEM_FRACTION=0.95.")
        return "\n".join([*lines, self.advice])

    @property
    def advice(self) -> str:
        if best := self.best:
            peak = f"{format_bytes(best.peak_bytes)} per device"
            if not self.overrides:
                return f"* The config fits as it is, in {peak}."
            flags = (
                shlex.quote(f"--config.{key}={value}") for key, value in self.overrides.items()
            )
            return f"* Fits in {peak}, with: {' '.join(flags)}"
        if self.devices_needed:
            return f"Nothing fits. About {self.devices_needed} such devices would, under fsdp."
        return (
            "Nothing fits, on any number of such devices: one example's activations, or arrays "
            "that cannot be split, are too large. Try strategy.tensor, precision='bfloat16' or "
            "shorter examples."
        )
