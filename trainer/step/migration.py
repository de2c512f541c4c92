"""Brings the state of an older run up to the arrays that today's step has."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from meshfit import trees
from meshfit.errors import some_of
from meshfit.model.spec import Arrays
from meshfit.step import aliases, cohorts, half_precision, spikes
from meshfit.step.optimizers import group_of
from meshfit.step.phases import ONLY, PhaseSpec
from meshfit.trees import Json

_FIRST_VALUES = {
    "learning_rate_scale": 1.0,
    "loss_scale": half_precision.FIRST_LOSS_SCALE,
    "overflows": 0,
}


@dataclasses.dataclass
class Migration:
    """How to get the arrays `wanted` from a checkpoint that has the arrays `stored`, by path.

    Attributes:
        to_read: What to read from the checkpoint. `finish` makes the rest.
        to_drop: Its arrays that are of no use.
        restarted: The parameters whose moments start again, since they were the wrong ones.
    """

    wanted: Mapping[str, jax.ShapeDtypeStruct]
    stored: Mapping[str, Json]  # Each one's "shape" and "dtype".
    old_options: Json  # The checkpoint's `config.optimizer`, and today's.
    options: Json
    phases: Sequence[PhaseSpec]

    def __post_init__(self) -> None:
        self.to_read, self.restarted = dict(self.wanted), list[str]()
        self._copies = dict[str, str]()
        # A run may turn `skip_spikes` on or off at any resume.
        self.to_drop = set(filter(spikes.is_history, self.stored.keys() - self.wanted.keys()))
        lacking = self.wanted.keys() - self.stored.keys()
        self._fresh = {name for name in lacking if name == "spikes" or spikes.is_history(name)}
        is_older = not _FIRST_VALUES.keys() <= self.stored.keys()
        is_same = all(self.old_options[key] == self.options[key] for key in ("name", "options"))
        if is_older and is_same and aliases.works_by_layer(self.options):
            self._find_wrong_moments()
        for name, array in self.wanted.items():
            about = self.stored.get(name)
            if name in self._fresh or (is_older and not about and _is_new(name)):
                self._fresh.add(name)
                del self.to_read[name]
            elif cohorts.is_clocks(name) and about and tuple(about["shape"]) != array.shape:
                # Other parameters train now, which an optimizer with no moments allows.
                self.to_drop.add(name)
                self._fresh.add(name)
                del self.to_read[name]
            elif name.startswith("ema_variables/") and not about:
                # The average of the batch statistics starts from where they stand.
                self._copies[name] = name.removeprefix("ema_")
                del self.to_read[name]
            elif name.startswith("opt_state") and about:
                # Older runs hold the optimizer's state in its initial dtype, which may be narrow.
                old = jnp.dtype(about["dtype"])
                if old != array.dtype and jnp.promote_types(old, array.dtype) == array.dtype:
                    self._copies[name], self.to_read[name] = name, array.update(dtype=old)

    def _find_wrong_moments(self) -> None:
        """Older runs showed the optimizer a stack of layers as one array, and Muon every table."""
        params = {n.removeprefix("params/") for n in self.wanted if n.startswith("params/")}
        old = _by_owner({name: x["shape"] for name, x in self.stored.items()}, params)
        new = _by_owner({name: x.shape for name, x in self.wanted.items()}, params)
        for owner in sorted(old.keys() & new.keys()):
            before, now = old[owner], new[owner]
            changed = {name for name in before | now if before.get(name) != now.get(name)}
            # Adafactor keeps one zero in place of each moment that it does not use.
            if self.options["name"] != "adafactor" or any(before.get(n) != (1,) for n in changed):
                self.restarted += [owner] if changed else []
                changed = {*before, *now} if changed else changed
            self.to_drop |= changed & before.keys()
            self._fresh |= changed & now.keys()

    def describe(self) -> str:
        """What restarts, for the user. Empty if nothing does."""
        if not self.restarted:
            return ""
        return (
            f"The optimizer's moments restart for {some_of(self.restarted, 20)}. An earlier "
            f"meshfit gave {self.options['name']!r} a stack of layers as one array, or Muon a "
            "token table."
        )

    def finish(self, read: Arrays) -> Arrays:
        """All of `wanted`, from the arrays of `to_read`."""
        known = {name: np.asarray(value) for name, value in _FIRST_VALUES.items()}
        known |= {name: self._missed(name, read) for name in filter(cohorts.is_clocks, self._fresh)}

        def make(sources: Arrays) -> Arrays:
            values = {name: known.get(name, 0) for name in self._fresh} | sources
            return {n: jnp.full(like[n].shape, x, like[n].dtype) for n, x in values.items()}

        like = {name: self.wanted[name] for name in (*self._fresh, *self._copies)}
        if not like:
            return read
        made = jax.jit(make, out_shardings={name: x.sharding for name, x in like.items()})
        return read | made({name: read[source] for name, source in self._copies.items()})

    def _missed(self, clocks: str, read: Arrays) -> np.ndarray:
        """The updates that each parameter has sat out, by the groups of the checkpoint's config."""
        home = clocks.rsplit("/", 2)[0]  # Of the state that `optimizers.py` lays out.
        phase = next(p for p in self.phases if p.name == ONLY or p.name == clocks.split("/")[1])
        count, names = int(jax.device_get(read[f"{home}/2/count"])), sorted(phase.trained)
        if (len(names),) != self.wanted[clocks].shape:  # The user has given it only some of them.
            inside = (name for name in self.wanted if name.startswith(f"{home}/1/"))
            names = sorted({trees.owner_of(name, phase.trained) or "" for name in inside} - {""})
        missed = np.zeros(self.wanted[clocks].shape, np.int32)
        for i, name in enumerate(names):
            start = group_of(self.old_options, name).start // phase.every
            missed[i] = count if name in self.restarted else min(start, count)
        return missed


def _is_new(name: str) -> bool:
    return name in _FIRST_VALUES or name.startswith("remainders/") or cohorts.is_clocks(name)


def _by_owner(
    shapes: Mapping[str, Sequence[int]], params: set[str]
) -> dict[str, dict[str, tuple[int, ...]]]:
    """The shapes of the optimizer's arrays, by the parameter that they belong to."""
    found = collections.defaultdict[str, dict[str, tuple[int, ...]]](dict)
    for name, shape in shapes.items():
        if name.startswith("opt_state/") and (owner := trees.owner_of(name, params)):
            found[owner][name] = tuple(shape)
    return found
