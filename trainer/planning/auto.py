"""Resolves `strategy.name = "auto"` to a real strategy."""

from collections.abc import Callable, Sequence

import jax

from meshfit.cluster import hosts
from meshfit.configs import stored
from meshfit.configs.validation import validate
from meshfit.console import notice
from meshfit.errors import UsageError
from meshfit.planning.planner import Planner, Subject
from meshfit.planning.plans import Choices
from meshfit.reporting.summary import device_signature
from meshfit.strategies.arrangements import Arrangement
from meshfit.strategies.registry import LEANEST
from meshfit.trees import Json
from meshfit.units import format_bytes

# What the choice was made from, besides the devices and the model.
_BASIS = ("strategy.", "batch_size", "microbatches", "remat", "offload", "precision")


def choose(
    subject: Callable[[], Subject], saved: Json, devices: Sequence[jax.Device], last: Json
) -> Json:
    """The chosen `options` for `config.strategy`, and the `basis` on which that choice holds.

    `saved` is the config as it is stored, and `last` the run's last line of `starts.jsonl`. If the
    choice in that still holds, `subject` is not called, so no data is read.
    """
    values = stored.flat_values(saved)
    basis = {key: value for key, value in values.items() if key.startswith(_BASIS)}
    basis["devices"] = device_signature(devices)
    # An older run does not list the keys that have been added since.
    defaults = stored.flat_values(stored.to_json(validate({})))
    before = {key: value for key, value in defaults.items() if key in basis}
    if before | (last.get("auto") or {}).get("basis", {}) == basis:
        notice(f"auto keeps {last['strategy']}, which it chose for this run on these devices.")
        return last["auto"]
    planner = Planner(subject())
    return {"basis": basis, "options": hosts.from_lead(lambda: _choose(planner))}


def _choose(planner: Planner) -> Json:
    everything, own = planner.candidates(), planner.own
    allowed = [
        c
        for c in everything
        if c.choices._replace(arrangement=own.arrangement) == own
        and own.arrangement.widths.declared.items() <= c.arrangement.widths.declared.items()
    ]
    if not allowed:  # The widths do not suit the model, and this says why.
        planner.program(Choices(Arrangement(LEANEST, own.arrangement.widths)))
    # With three quarters of the memory to spare, compiling would only confirm the estimate.
    is_close = 4 * allowed[0].peak_bytes > planner.memory
    best = planner.plan(allowed, compile=is_close).best
    if best is None:
        advice = planner.plan(everything, compile=False).advice.removeprefix("* ")
        raise UsageError(
            f"strategy.name='auto' found no layout that fits {format_bytes(planner.memory)} with "
            f"microbatches={own.microbatches}, and it changes nothing else. By estimate: {advice}"
        )
    notice(
        f"auto chose {best.arrangement}: {format_bytes(best.peak_bytes)} of "
        f"{format_bytes(planner.memory)} per device ({best.source}), and "
        f"{format_bytes(best.traffic_bytes)} of traffic per step."
    )
    return best.arrangement.options
