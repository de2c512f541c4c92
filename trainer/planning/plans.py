"""The planner's answer."""

import dataclasses
import shlex
from typing import Any, NamedTuple

from meshfit.strategies.arrangements import Arrangement
from meshfit.units import format_bytes, format_table


class Choices(NamedTuple):
    """The settings that the planner varies."""

    arrangement: Arrangement
    microbatches: int = 1
    remat: tuple[str, ...] = ()
    offload: tuple[str, ...] = ()

    @property
    def changes(self) -> dict[str, Any]:
        """The same, by config key."""
        own = {key: value for key, value in self._asdict().items() if key != "arrangement"}
        return self.arrangement.changes | own


@dataclasses.dataclass
class Candidate:
    """One way to run. Bytes are per device, and traffic is per step."""

    arrangement: Arrangement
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
    offload: tuple[str, ...] = ()

    @property
    def choices(self) -> Choices:
        return Choices(self.arrangement, self.microbatches, self.remat, self.offload)

    @property
    def rank(self) -> tuple[int, ...]:
        """Lower is better. Offloading and the declared widths are for when nothing else fits."""
        idles = self.microbatches < self.arrangement.widths.stages
        resorts = idles, len(self.offload), bool(self.arrangement.widths.declared)
        return *resorts, self.microbatches, bool(self.remat), self.traffic_bytes

    @property
    def strategy(self) -> str:
        return self.arrangement.name

    def to_json(self) -> dict[str, Any]:
        rest = {name: value for name, value in vars(self).items() if name != "arrangement"}
        return {"strategy": self.strategy, **vars(self.arrangement.widths), **rest}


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

    def _of_interest(self) -> list[Candidate]:
        """The rows of the table. Each last resort gets one: its best that fits, or its smallest."""
        shown, settled = [c for c in self.candidates if c.source == "compiled"], set[Any]()
        resorts: dict[Any, list[Candidate]] = {}
        for c in sorted(self.candidates, key=lambda c: c.microbatches):
            if c.offload or c.arrangement.widths.declared:
                resorts.setdefault(c.offload or c.arrangement, []).append(c)
                continue
            # More microbatches are of no interest once it fits, or if the state alone does not.
            if not {str(c.arrangement), (str(c.arrangement), c.remat)} & settled:
                shown.append(c)
            if c.state_bytes > self.memory or c.fits:
                settled.add((str(c.arrangement), c.remat) if c.fits else str(c.arrangement))
        for group in resorts.values():
            shown.append(min(group, key=lambda c: (0, *c.rank) if c.fits else (1, c.peak_bytes)))
        return sorted(
            {id(c): c for c in shown}.values(),
            key=lambda c: (
                bool(c.offload),
                bool(c.arrangement.widths.declared),
                -c.state_bytes,
                str(c.arrangement),
                c.remat,
                c.microbatches,
            ),
        )

    def __repr__(self) -> str:
        header = (
            "strategy micro remat params optimizer gradients activations peak traffic fits source"
        )
        rows = [tuple(header.split())]
        for c in self._of_interest():
            sizes = (
                c.parameter_bytes,
                c.optimizer_bytes,
                c.gradient_bytes,
                c.activation_bytes,
                c.peak_bytes,
                c.traffic_bytes,
            )
            name = str(c.arrangement) + (f" offload={','.join(c.offload)}" if c.offload else "")
            fits = "yes *" if c.recommended else "yes" if c.fits else "no"
            way = name, str(c.microbatches), ",".join(c.remat) or "-"
            rows.append((*way, *map(format_bytes, sizes), fits, c.source))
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
            "that cannot be split, are too large. Try strategy.tensor, strategy.sequence, "
            "precision='bfloat16' or shorter examples."
        )
