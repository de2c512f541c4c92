"""Finds the Optax optimizer that `config.optimizer.name` names, and says what kind it is."""

import functools
import inspect
from collections.abc import Callable

import optax
from ml_collections import ConfigDict

from meshfit.errors import UsageError, suggest
from meshfit.trees import Json

Alias = Callable[..., optax.GradientTransformation]

# These look at each array as a whole: its norm, its rows and columns, or its singular vectors. The
# others treat each element alone or all arrays as one, so stacking makes no difference to them.
_PER_ARRAY = ("adafactor", "fromage", "galore", "lamb", "lars", "muon", "novograd", "sm3")
# Beyond optax's own: those whose updates are proportional to the rate, and those that are not but
# keep each parameter's state apart.
_LINEAR = ("muon", "ademamix", "simplified_ademamix", "adopt", "acprop", "galore")
_SEPARATE = ("fromage", "cocob", "madgrad", "rprop")
# These take a number for their rate, and no schedule.
CONSTANT = ("optimistic_adam", "polyak_sgd", "rprop", "sm3")


@functools.cache
def aliases() -> dict[str, Alias]:
    """Every optimizer of Optax that takes a learning rate first, by name."""
    return {
        name: alias
        for module in (optax.contrib, optax)
        for name, alias in vars(module).items()
        if (inspect.isfunction(alias) or isinstance(alias, functools.partial))
        and next(iter(inspect.signature(alias).parameters), None)
        in ("learning_rate", "max_learning_rate")
        and not name.startswith(("scale_by", "_"))
    }


def find_alias(options: ConfigDict) -> Alias:
    """The optimizer that `config.optimizer` names, once its options and groups are checked."""
    name = options.name
    if name not in aliases():
        hint = suggest(name.lower(), aliases())
        raise UsageError(f"optimizer.name={name!r} is not an Optax optimizer. {hint}")
    accepted = set(inspect.signature(aliases()[name]).parameters)
    for key in options.options:
        if key in ("learning_rate", "weight_decay"):
            raise UsageError(f"optimizer.options.{key} has a key of its own: set optimizer.{key}.")
        if key not in accepted:
            raise UsageError(
                f"optimizer.options.{key} is not an argument of optax.{name}. "
                + suggest(key, accepted - {"learning_rate", "weight_decay"})
            )
    _check_groups(options)
    if name in CONSTANT and (options.schedule != "constant" or options.warmup_steps):
        raise UsageError(
            f"optax.{name} takes no schedule. Leave out optimizer.schedule and warmup_steps, or "
            "set run.learning_rate_scale in a callback."
        )
    return aliases()[name]


def _check_groups(options: ConfigDict) -> None:
    name, groups = options.name, [own for _, own in options.groups]
    # A group's updates are scaled, which is a scaled rate only where they are linear in it.
    is_linear = name in {*vars(optax), *_LINEAR} - {"lbfgs", "polyak_sgd", *_SEPARATE}
    refused = []
    if any(x.get("learning_rate_scale", 1) != 1 for x in groups) and not (
        is_linear or name == "sophia"
    ):
        refused.append(f"scale the rate of {name!r}")
    if any(x.get("start") for x in groups) and not (is_linear or name in _SEPARATE):
        refused.append(f"start {name!r} late")
    if refused:
        raise UsageError(
            f"optimizer.groups cannot {' or '.join(refused)}. Use another optimizer, or "
            "optax.partition in make_optimizer."
        )


def works_by_layer(options: ConfigDict | Json) -> bool:
    """Whether the optimizer must be shown each layer and expert by itself.

    Not if the user has told it the axes of the arrays, as they are stored.
    """
    is_told = any(key.endswith("dimension_numbers") for key in options["options"])
    return options["name"] in _PER_ARRAY and not is_told
