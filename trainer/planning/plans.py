"""`Plan`, which `meshfit.plan` returns, and how it prints."""

import dataclasses
import shlex
from collections.abc import Collection
from typing import NamedTuple

from meshfit.strategies.arrangements import Arrangement
from meshfit.trees import Json
from meshfit.units import format_bytes, format_table

# How much of a GPU's memory JAX takes, unless it is told otherwise.
JAX_SHARE = 0.75


class Choices(NamedTuple):
    """The settings that the planner varies."""

    arrangement: Arrangement
    microbatches: int = 1
    remat: tuple[str, ...] = ()
    offload: tuple[str, ...] = ()

    @property
    def changes(self) -> Json:
        """These settings, by dotted config key."""
        own = {"microbatches": self.microbatches, "remat": self.remat, "offload": self.offload}
        return self.arrangement.changes | own

    def describe(self, keys: Collection[str]) -> str:
        """The settings of some config keys, such as "fsdp, microbatches=2, remat=Block"."""
        words = {
            "strategy.name": str(self.arrangement),
            "microbatches": f"microbatches={self.microbatches}",
            "remat": f"remat={','.join(self.remat) or None}",
        }
        return ", ".join(text for key, text in words.items() if key in keys)

    def overrides(self, old: "Choices") -> Json:
        """The settings that differ from `old`, as the command line takes them."""
        new = {key: value for key, value in self.changes.items() if value != old.changes[key]}
        return new | {key: ",".join(new[key]) or None for key in new.keys() & {"remat", "offload"}}


@dataclasses.dataclass
class Candidate:
    """One way to run, and its cost. Bytes are per device, and traffic is per step."""

    arrangement: Arrangement
    microbatches: int
    remat: tuple[str, ...]
    offload: tuple[str, ...]
    parameter_bytes: int
    optimizer_bytes: int
    state_bytes: int  # Those two and the rest of the state; exact.
    gradient_bytes: int
    activation_bytes: int  # Everything else at the peak.
    traffic_bytes: int
    memory_bytes: int  # The budget.
    gathers_across_hosts: bool  # Or across a TPU's slices.
    cost: int  # A guess at a step's time, as the FLOPs that a device could do in it.
    source: str = "estimate"  # Or "compiled".
    recommended: bool = False

    @property
    def peak_bytes(self) -> int:
        return self.state_bytes + self.gradient_bytes + self.activation_bytes

    @property
    def fits(self) -> bool:
        return self.fits_with(1)

    def fits_with(self, share: float) -> bool:
        """Whether it fits if gradients and activations take only this share of their figures."""
        return self.state_bytes + share * (self.peak_bytes - self.state_bytes) <= self.memory_bytes

    @property
    def choices(self) -> Choices:
        return Choices(self.arrangement, self.microbatches, self.remat, self.offload)

    @property
    def rank(self) -> tuple[int, ...]:
        """Lower is better. Offloading, sequence, experts and stages are last resorts."""
        idles = self.microbatches < self.arrangement.widths.stages
        resorts = idles, len(self.offload), bool(self.arrangement.widths.declared)
        return *resorts, self.gathers_across_hosts, self.cost

    @property
    def strategy(self) -> str:
        return self.arrangement.name

    def to_json(self) -> Json:
        rest = {name: value for name, value in vars(self).items() if name != "arrangement"}
        totals = {"peak_bytes": self.peak_bytes, "fits": self.fits}
        return {"strategy": self.strategy, **vars(self.arrangement.widths), **rest, **totals}


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """What fits on the devices. Print it, or read `candidates`, `best` and `overrides`."""

    candidates: list[Candidate]
    devices: str
    memory: int
    compiler: str
    # The config keys to change, to run `best`.
    overrides: Json
    # If nothing fits: about how many devices would, or None if no number would.
    devices_needed: int | None
    # Whether `memory` is all of a GPU's, of which JAX takes three quarters unless it is told to.
    is_whole_card: bool = False
    # What the config's "auto" values come to in `best`, in words, if it needs no overrides.
    chosen: str = ""
    own: Choices | None = None  # The config's.
    # Whether the model takes batch statistics, which another number of microbatches would change.
    has_statistics: bool = False

    @property
    def best(self) -> Candidate | None:
        return next((c for c in self.candidates if c.recommended), None)

    def to_json(self) -> list[Json]:
        return [c.to_json() | {"compiler": self.compiler} for c in self.candidates]

    def _shown(self) -> list[Candidate]:
        """The rows of the table. Each last resort gets one: its best that fits, or its smallest."""
        shown = [c for c in self.candidates if c.source == "compiled" or c.recommended]
        shown += [c for c in self.candidates if c.choices == self.own]
        settled, resorts = set[object](), dict[object, list[Candidate]]()
        for c in sorted(self.candidates, key=lambda c: c.microbatches):
            name = str(c.arrangement)
            if c.offload or c.arrangement.widths.declared:
                resorts.setdefault(c.offload or c.arrangement, []).append(c)
                continue
            # More microbatches are of no interest once it fits, or if the state alone does not.
            if not {name, (name, c.remat)} & settled:
                shown.append(c)
            if c.state_bytes > self.memory or c.fits:
                settled.add((name, c.remat) if c.fits else name)
        for group in resorts.values():
            shown.append(min(group, key=lambda c: (0, *c.rank) if c.fits else (1, c.peak_bytes)))

        def order(c: Candidate) -> tuple[object, ...]:
            resort = bool(c.offload), bool(c.arrangement.widths.declared)
            return *resort, -c.state_bytes, str(c.arrangement), c.remat, c.microbatches

        return sorted({id(c): c for c in shown}.values(), key=order)

    def __repr__(self) -> str:
        columns = "params optimizer gradients activations peak traffic"
        rows = [f"strategy micro remat {columns} fits source".split()]
        for c in self._shown():
            held = c.parameter_bytes, c.optimizer_bytes, c.gradient_bytes, c.activation_bytes
            sizes = map(format_bytes, (*held, c.peak_bytes, c.traffic_bytes))
            name = str(c.arrangement) + (f" offload={','.join(c.offload)}" if c.offload else "")
            fits = "yes *" if c.recommended else "yes" if c.fits else "no"
            remat = ",".join(c.remat) or "-"
            rows.append([name, str(c.microbatches), remat, *sizes, fits, c.source])
        head = f"{self.devices}, {format_bytes(self.memory)} each."
        lines = [f"{head} Bytes per device; traffic per step.", "", format_table(rows), ""]
        lines.append(f"Compiler: {self.compiler}")
        if self.is_whole_card and self.best and self.best.peak_bytes > JAX_SHARE * self.memory:
            lines.append("JAX takes 75% of a GPU by default: set XLA_CLIENT_MEM_FRACTION=0.95.")
        return "\n".join([*lines, self.advice])

    @property
    def advice(self) -> str:
        """The plan's last line: the overrides to paste, or what to do if nothing fits."""
        if best := self.best:
            peak = f"{format_bytes(best.peak_bytes)} per device"
            if not self.overrides:
                chosen = f" auto takes {self.chosen}." if self.chosen else ""
                return f"* The config fits as it is, in {peak}.{chosen}"
            flags = shlex.join(f"--config.{key}={value}" for key, value in self.overrides.items())
            if best.source == "estimate":
                peak += " by estimate"
            if self.has_statistics and "microbatches" in self.overrides:
                peak += ", if you accept batch statistics that are taken per microbatch"
            return f"* Fits in {peak}, with: {flags}"
        if self.devices_needed:
            return f"Nothing fits. About {self.devices_needed} such devices would, under fsdp."
        return (
            "Nothing fits, on any number of such devices: one example's activations, or arrays "
            "that cannot be split, are too large. Try strategy.tensor, strategy.sequence, "
            "precision='bfloat16' or shorter examples."
        )
