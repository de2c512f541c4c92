"""The parts of a step: each has a loss, the parameters that it trains, and an optimizer."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from ml_collections import ConfigDict

from meshfit.configs import values
from meshfit.configs.patterns import select
from meshfit.errors import UsageError
from meshfit.model.blueprint import Blueprint
from meshfit.step import optimizers, wrapped

# The name of a plain trainer's one phase.
ONLY = ""


@dataclasses.dataclass(frozen=True)
class Phase:
    """One of the losses that `Trainer.make_phases` returns.

    Attributes:
        loss: Called as `loss(model, batch, ctx)`, and returns what `Trainer.loss` would.
        trains: Path patterns of the parameters that it moves.
        optimizer: Any Optax optimizer. None is the one that `config.optimizer` describes.
        every: It runs in the steps that are multiples of this.
    """

    loss: Callable[..., Any]
    trains: Sequence[str]
    optimizer: Any = None
    every: int = 1

    def __post_init__(self) -> None:
        if not callable(self.loss):
            raise UsageError(f"Phase: loss={self.loss!r} must take (model, batch, ctx).")
        for name, read in (("trains", values.several(values.text)), ("every", values.whole(1))):
            given = getattr(self, name)
            try:
                object.__setattr__(self, name, read(given))
            except ValueError as error:
                raise UsageError(f"Phase: {name}={given!r} must be {error}.") from None


@dataclasses.dataclass(frozen=True)
class Part:
    """A phase, fitted to a model. It leaves out the loss, which would keep the trainer alive."""

    name: str
    trained: list[str]
    optimizer: wrapped.Optimizer
    # The learning rates by name and by the steps done, if the optimizer is the config's.
    rates: Callable[[Any], dict[str, Any]] | None
    every: int = 1

    def state_in(self, opt_state: Any) -> Any:
        return opt_state if self.name == ONLY else opt_state[self.name]


def joined(states: Mapping[str, Any]) -> Any:
    """The state's `opt_state`, from that of each phase."""
    return states[ONLY] if ONLY in states else dict(states)


def prefixed(phase: str, name: str) -> str:
    return name if phase == ONLY else f"{phase}_{name}"


def only_part(blueprint: Blueprint, optimizer: Any, rates: Any) -> Part:
    trained = blueprint.trainable
    optimizer = wrapped.Optimizer(optimizer, _shapes(blueprint, trained), is_own=rates is not None)
    return Part(ONLY, trained, optimizer, rates)


def parts_of(
    phases: Any, blueprint: Blueprint, options: ConfigDict, schedule: Callable[[Any], Any]
) -> list[Part]:
    """`phases` is what `make_phases` returned, and `options` is `config.optimizer`."""
    if not (isinstance(phases, Mapping) and phases):
        raise UsageError(f"make_phases returned {phases!r:.80}. Return a dict of meshfit.Phase.")
    if blueprint.overwritten:
        raise UsageError("FP8 layers cannot be trained in phases. Use bfloat16, or one loss.")
    parts = []
    for name, phase in phases.items():
        if not (isinstance(name, str) and re.fullmatch(r"[\w-]+", name)):
            raise UsageError(f"make_phases: {name!r} is no name. Use letters, digits, - and _.")
        if not isinstance(phase, Phase):
            raise UsageError(f"make_phases: {name!r} must be a meshfit.Phase(loss, trains=...).")
        chosen = select(phase.trains, blueprint.parameters, f"Phase {name!r}, trains")
        if not (trained := [path for path in blueprint.trainable if path in chosen]):
            raise UsageError(
                f"Phase {name!r} has nothing to train: trains={phase.trains} names no parameter "
                "that is not frozen. Name more, or freeze less."
            )
        given, rates = phase.optimizer, None
        if given is None:
            given = optimizers.make_optimizer(options, schedule, phase.every)
            rates = optimizers.rates(options, schedule, trained)
        is_own = rates is not None
        optimizer = wrapped.Optimizer(given, _shapes(blueprint, trained), is_own, is_own)
        parts.append(Part(name, trained, optimizer, rates, phase.every))
    return parts


def _shapes(blueprint: Blueprint, names: list[str]) -> Any:
    shapes = {n: jax.ShapeDtypeStruct(s.shape, s.dtype) for n, s in blueprint.slots.items()}
    return blueprint.nest(shapes, names)
