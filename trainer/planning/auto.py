"""Resolves the config's `"auto"` values: the strategy, the microbatches and remat."""

import hashlib
import json
from collections.abc import Callable, Collection, Sequence

import jax

from meshfit.cluster import hosts
from meshfit.configs import roles, stored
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

# What the choice was made from, besides the devices,
_BASIS = ("strategy.", "batch_size", "microbatches", "remat", "offload", "precision", "quantize")
# and the sections that say how large the model and its examples are.
_TASK = ("model", "data", "lora", "freeze")


def choose(
    subject: Callable[[], Subject],
    saved: Json,
    devices: Sequence[jax.Device],
    last: Json,
    for_training: bool,
) -> Json:
    """What was chosen, which `changes` reads, with the `basis` and `task` for which that holds.

    `saved` is the config as it is stored, and `last` the run's last line of `starts.jsonl`. If the
    choice in that still holds, `subject` is not called, so no data is read.

    If training would not fit, that is refused `for_training`. Any other use gets the leanest way to
    run, which `is_for_reading`.
    """
    values, earlier = stored.flat_values(saved), last.get("auto") or {}
    basis = {key: value for key, value in values.items() if key.startswith(_BASIS)}
    basis["devices"] = device_signature(devices)
    sizes = json.dumps({k: x for k, x in sorted(values.items()) if roles.is_under(k, *_TASK)})
    task = hashlib.sha256(sizes.encode()).hexdigest()[:16]
    # An older run does not list the keys that have been added since.
    defaults = stored.flat_values(stored.to_json(validate({})))
    before = {key: value for key, value in defaults.items() if key in basis}
    if before | earlier.get("basis", {}) == basis and earlier.get("task", task) == task:
        kept = earlier.get("summary", last["strategy"])
        notice(f"auto keeps {kept}, which it chose for this run on these devices.")
        return earlier
    planner = Planner(subject())
    return {"basis": basis, "task": task, **hosts.from_lead(lambda: _choose(planner, for_training))}


def changes(choice: Json) -> Json:
    """The values that stand for the config's "auto", by dotted key."""
    options = {f"strategy.{key}": value for key, value in choice.get("options", {}).items()}
    return options | {key: choice[key] for key in ("microbatches", "remat") if key in choice}


def is_for_reading(choice: Json | None) -> bool:
    """Whether a choice serves to evaluate, predict and export, but would not fit to train."""
    return bool(choice and choice.get("is_for_reading"))


def _choose(planner: Planner, for_training: bool) -> Json:
    allowed, own = planner.candidates(only_allowed=True), planner.own
    if not allowed:  # The widths do not suit the model, and this says why.
        planner.program(Choices(Arrangement(LEANEST, own.arrangement.widths)))
        raise UsageError(
            "offload='activations' moves the inputs of rematerialised blocks, but remat='auto' "
            "found no block. Set remat to your block's class, or leave 'activations' out."
        )
    # With three quarters of the memory to spare, compiling would only confirm the estimate.
    is_close = 4 * allowed[0].peak_bytes > planner.memory
    best = planner.plan(allowed, compile=is_close).best
    if best is None and for_training:
        raise _nothing_fits(planner, min(c.peak_bytes for c in allowed))
    if best is None:
        leanest = min(allowed, key=lambda c: (len(c.arrangement.widths.declared), c.peak_bytes))
        choice = _recorded(leanest.choices, planner.auto_keys)
        notice(
            f"auto takes {choice['summary']} to read the model. Training it would not fit "
            f"{format_bytes(planner.memory)} per device."
        )
        return choice | {"is_for_reading": True}
    choice = _recorded(best.choices, planner.auto_keys)
    notice(
        f"auto chose {choice['summary']}: {format_bytes(best.peak_bytes)} of "
        f"{format_bytes(planner.memory)} per device ({best.source}), and "
        f"{format_bytes(best.traffic_bytes)} of traffic per step."
    )
    return choice


def _recorded(choices: Choices, keys: Collection[str]) -> Json:
    """The values of `choices` for the config's "auto" `keys`, as a run records them."""
    chosen = {key: x for key, x in choices.changes.items() if key in keys}
    if chosen.pop("strategy.name", None):
        chosen["options"] = choices.arrangement.options
    return chosen | {"summary": choices.describe(keys)}


def _nothing_fits(planner: Planner, least: int) -> UsageError:
    advice = planner.plan_otherwise().advice.removeprefix("* ")
    fixed = planner.own.describe({"strategy.name", "microbatches", "remat"} - planner.auto_keys)
    limits = f" with {fixed}, which you set" if fixed else ""
    if "microbatches" in planner.auto_keys and planner.has_statistics:
        limits += ". It takes one microbatch, since more would change the batch statistics"
    return UsageError(
        f"auto found nothing that fits {format_bytes(planner.memory)}{limits}. The leanest takes "
        f"{format_bytes(least)}. {advice}"
    )
