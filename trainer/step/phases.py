"""The phases of a step: each has a loss, the parameters that it trains, and an optimizer."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from meshfit.configs import values
from meshfit.configs.patterns import select
from meshfit.errors import UsageError
from meshfit.model.spec import Arrays, ModelSpec
from meshfit.step import optimizers, wrapped
from meshfit.step.half_precision import is_half
from meshfit.trees import PyTree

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
    optimizer: optax.GradientTransformation | None = None
    every: int = 1

    def __post_init__(self) -> None:
        if not callable(self.loss):
            raise UsageError(f"Phase: loss={self.loss!r} must take (model, batch, ctx).")
        for name, reader in (("trains", values.several(values.text)), ("every", values.whole(1))):
            value = values.read_argument(f"Phase: {name}", getattr(self, name), reader)
            object.__setattr__(self, name, value)


@dataclasses.dataclass(frozen=True)
class PhaseSpec:
    """A phase, fitted to a model. It leaves out the loss, which would keep the trainer alive."""

    name: str
    trained: list[str]
    optimizer: wrapped.Optimizer
    # The learning rates by name and by the steps done, if the optimizer is the config's.
    rates: Callable[[jax.Array], Arrays] | None
    every: int = 1
    # Whether it is, or is built on, the config's optimizer. That sees 16-bit weights in float32.
    is_configured: bool = False

    def state_in(self, opt_state: PyTree) -> PyTree:
        """This phase's part of the state's `opt_state`."""
        return opt_state if self.name == ONLY else opt_state[self.name]


def joined(states: Mapping[str, PyTree]) -> PyTree:
    """The state's `opt_state`, from that of each phase."""
    return states[ONLY] if ONLY in states else dict(states)


def prefixed(phase: str, name: str) -> str:
    """The name under which a phase's metric is logged."""
    return name if phase == ONLY else f"{phase}_{name}"


class Methods(Protocol):
    """The methods of a `Trainer` that say what is trained, and how."""

    def make_phases(self) -> object: ...
    def make_optimizer(self) -> object: ...
    def overrides(self, name: str) -> bool: ...


def resolve(
    methods: Methods,
    spec: ModelSpec,
    options: ConfigDict,
    schedule: optax.Schedule,
    configured: Callable[[], optax.GradientTransformation],
    was_asked_for: Callable[[], bool],
) -> list[PhaseSpec]:
    """A trainer's phases, or the only one of a trainer with a plain `loss`.

    `options` is `config.optimizer`. `configured` gives the optimizer that it describes, and
    `was_asked_for` says whether `make_optimizer` has asked for that.
    """
    optimizers.check_groups(options, spec.parameters)
    if (given := methods.make_phases()) is not None:
        if both := [name for name in ("loss", "make_optimizer") if methods.overrides(name)]:
            raise UsageError(
                f"The trainer defines both make_phases and {both[0]}. Phases take the place of "
                f"{both[0]}: rename or delete it, and give each Phase its own."
            )
        return _several(given, spec, options, schedule, configured)
    given, rates = methods.make_optimizer(), None
    if (is_configured := was_asked_for()) and given is configured():
        rates = optimizers.rates(options, schedule, spec.trainable)
    elif options.groups and not is_configured:
        raise UsageError(
            "optimizer.groups has no effect, since make_optimizer is overridden. Leave it "
            "empty, or build on super().make_optimizer()."
        )
    shapes = _shapes(spec, spec.trainable, is_configured)
    optimizer = wrapped.Optimizer(given, shapes, is_configured and rates is None, rates is not None)
    return [PhaseSpec(ONLY, spec.trainable, optimizer, rates, is_configured=is_configured)]


def _several(
    phases: object,
    spec: ModelSpec,
    options: ConfigDict,
    schedule: optax.Schedule,
    configured: Callable[[], optax.GradientTransformation],
) -> list[PhaseSpec]:
    if not (isinstance(phases, Mapping) and phases):
        raise UsageError(f"make_phases returned {phases!r:.80}. Return a dict of meshfit.Phase.")
    if spec.overwritten:
        raise UsageError("FP8 layers cannot be trained in phases. Use bfloat16, or one loss.")
    resolved = []
    for name, phase in phases.items():
        if not (isinstance(name, str) and re.fullmatch(r"[\w-]+", name)):
            raise UsageError(f"make_phases: {name!r} is no name. Use letters, digits, - and _.")
        if not isinstance(phase, Phase):
            raise UsageError(f"make_phases: {name!r} must be a meshfit.Phase(loss, trains=...).")
        chosen = select(phase.trains, spec.parameters, f"Phase {name!r}, trains")
        if not (trained := [path for path in spec.trainable if path in chosen]):
            raise UsageError(
                f"Phase {name!r} has nothing to train: trains={phase.trains} names no parameter "
                "that is not frozen. Name more, or freeze less."
            )
        given, rates = phase.optimizer, None
        if given is None:
            given = configured()
            rates = optimizers.rates(options, schedule, trained)
        is_own = rates is not None
        optimizer = wrapped.Optimizer(
            given, _shapes(spec, trained, is_own), takes_clock=is_own, is_own=is_own
        )
        resolved.append(PhaseSpec(name, trained, optimizer, rates, phase.every, is_own))
    return resolved


def _shapes(spec: ModelSpec, names: list[str], is_configured: bool) -> PyTree:
    """The parameters as the optimizer sees them."""
    arrays = spec.abstract_arrays()
    if is_configured:
        arrays |= {n: x.update(dtype=jnp.float32) for n, x in arrays.items() if is_half(x.dtype)}
    return spec.nest(arrays, names)
