"""What a change to a config key changes: the model, what is learned, or only how a run is run."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from meshfit.configs import stored
from meshfit.errors import UsageError

# Each entry is a key, or a whole section.
_BOOKKEEPING = (
    *("workdir", "steps", "epochs", "steps_per_call", "log_every", "eval_every", "writers"),
    *("log_norms", "stall_seconds", "checkpoint", "loader", "profile"),
)
_LAYOUT = ("strategy", "microbatches", "remat", "remat_policy", "offload")
_MODEL = (
    *("model", "lora", "freeze", "eval_mode", "precision", "ema_decay", "optimizer"),
    *("seed", "init_from", "quantize"),
)
# Optimizers whose `nu` has the name and the shape of Adam's, and another meaning.
_OTHER_MOMENTS = {"adamax": "largest", "adamaxw": "largest", "adabelief": "centred"}

Changes = dict[str, tuple[Any, Any]]


def is_under(key: str, *names: str) -> bool:
    """Whether a dotted key is one of `names`, or is inside one."""
    return any(key == name or key.startswith(f"{name}.") for name in names)


def is_harmless(key: str) -> bool:
    """Whether neither the first weights nor the choice of a strategy depend on the key."""
    return is_under(key, *_BOOKKEEPING, "shuffle", "trainer")


def defines_the_model(key: str) -> bool:
    """Whether the key says which arrays a checkpoint has, or what they compute."""
    return is_under(key, *_MODEL)


def defines_a_step(key: str) -> bool:
    """Whether a replay of a step needs the key as it was. A schedule may end at `steps`."""
    is_free = is_under(key, *_BOOKKEEPING, *_LAYOUT, "trainer")
    return not is_free or key in ("steps", "epochs", "microbatches")


def changes_in_learning(old: Mapping[str, Any], new: Mapping[str, Any], has_stats: bool) -> Changes:
    """The differences between two saved configs that would make a run learn something else.

    With `has_stats`, the model has batch statistics, which each microbatch computes for itself.
    """

    def counts(key: str, before: Any, now: Any) -> bool:
        if key == "trainer":  # Only the command line needs it, and a file may have been renamed.
            return bool(before and now) and before.partition(":")[2] != now.partition(":")[2]
        if key in ("init_from", "resume_from"):  # Once they have served, they may be dropped.
            return now is not None
        is_neutral = is_under(key, *_BOOKKEEPING, *_LAYOUT, "skip_nonfinite")
        return not is_neutral or (key == "microbatches" and has_stats)

    return {key: pair for key, pair in stored.differences(old, new).items() if counts(key, *pair)}


def lora_scale(options: Mapping[str, Any] | ConfigDict) -> float:
    """What adapters are multiplied by, given the `lora` section. 0 if there are none."""
    return (options["alpha"] or rank) / rank if (rank := options.get("rank")) else 0


def refuse_misreading(
    old: Mapping[str, Any], new: Mapping[str, Any], where: object, is_training: bool
) -> None:
    """Raises if the saved config `new` takes arrays that `old` trained for something else."""
    scales = [lora_scale(config.get("lora", {})) for config in (old, new)]
    if all(scales) and scales[0] != scales[1]:
        raise UsageError(
            f"The adapters of {where} were trained with lora.alpha={old['lora']['alpha']}, and "
            f"would be another model with {new['lora']['alpha']}. Set it as it was, or use a new "
            "workdir."
        )
    before, now = (config["optimizer"]["name"] for config in (old, new))
    if is_training and _OTHER_MOMENTS.get(before) != _OTHER_MOMENTS.get(now):
        raise UsageError(
            f"optimizer.name={now!r} would misread the moments that {before!r} left in {where}. "
            "Set it as it was, or use a new workdir, with init_from set to this one."
        )
