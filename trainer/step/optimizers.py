"""The optimizer that `config.optimizer` describes."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from meshfit import trees
from meshfit.configs.errors import UsageError, suggest
from meshfit.step import norms


def make_schedule(options: ConfigDict, total_steps: Callable[[], int]) -> optax.Schedule:
    """`total_steps` is called only to trace a decay, since counting epochs needs the data."""
    peak, warmup = options.learning_rate, options.warmup_steps

    def schedule(count: Any) -> Any:
        after = optax.constant_schedule(peak)
        if options.schedule != "constant":
            steps = max(total_steps() - warmup, 1)
            cosine = options.schedule == "cosine"
            after = (
                optax.cosine_decay_schedule(peak, steps)
                if cosine
                else optax.linear_schedule(peak, 0.0, steps)
            )
        if not warmup:
            return after(count)
        return optax.join_schedules([optax.linear_schedule(0.0, peak, warmup), after], [warmup])(
            count
        )

    return schedule


@functools.cache
def _aliases() -> dict[str, Any]:
    return {
        name: alias
        for module in (optax.contrib, optax)
        for name, alias in vars(module).items()
        if (inspect.isfunction(alias) or isinstance(alias, functools.partial))
        and next(iter(inspect.signature(alias).parameters), None) == "learning_rate"
        and not name.startswith("scale_by")
    }


def find_alias(options: ConfigDict) -> Callable[..., optax.GradientTransformation]:
    aliases = _aliases()
    if options.name not in aliases:
        hint = suggest(options.name.lower(), aliases)
        raise UsageError(f"optimizer.name={options.name!r} is not an Optax optimizer. {hint}")
    accepted = set(inspect.signature(aliases[options.name]).parameters)
    for key in options.options:
        if key in ("learning_rate", "weight_decay"):
            raise UsageError(f"optimizer.options.{key} has a key of its own: set optimizer.{key}.")
        if key not in accepted:
            raise UsageError(
                f"optimizer.options.{key} is not an argument of optax.{options.name}. "
                + suggest(key, accepted - {"learning_rate", "weight_decay"})
            )
    return aliases[options.name]


def make_optimizer(options: ConfigDict, schedule: optax.Schedule) -> optax.GradientTransformation:
    """Its state has the same structure whatever the rate, schedule, decay and clipping, so a
    resumed run can change them."""
    alias, arguments = find_alias(options), options.options.to_dict()
    accepted = inspect.signature(alias).parameters
    # Optax's own decay differs from alias to alias, and some of them ignore their mask.
    if "weight_decay" in accepted:
        arguments["weight_decay"] = 0.0
    mask = arguments.get("mask", arguments.get("weight_decay_mask", _decayed))
    try:
        inner = alias(schedule, **arguments)
    except TypeError as error:
        raise UsageError(
            f"optimizer.name={options.name!r} cannot be built from the config: {error}. Give what "
            "is missing in optimizer.options, or override make_optimizer."
        ) from None
    clip = _clip(options.clip_norm) if options.clip_norm else optax.identity()
    return optax.chain(clip, inner, _decay_weights(options.weight_decay, schedule, mask))


def _clip(most: float) -> optax.GradientTransformation:
    """Optax's `clip_by_global_norm` squares in the gradient's own dtype, which overflows."""

    def update(updates: Any, _: Any) -> Any:
        arrays = jax.tree.leaves(updates)
        norm = norms.from_squares(norms.squares(arrays), norms.squares(arrays, shrunk=True))
        excess = jnp.maximum(norm / most, 1)
        return jax.tree.map(lambda x: (x / excess).astype(x.dtype), updates)

    return optax.stateless(update)


def _decayed(params: Any) -> Any:
    # Stacked layers and attention heads give biases and norms a second axis, hence the names.
    return trees.map_named(
        lambda name, x: x.ndim > 1 and name.rpartition("/")[2] not in ("bias", "scale"), params
    )


def _decay_weights(
    rate: float, schedule: optax.Schedule, mask: Any
) -> optax.GradientTransformation:
    """AdamW's decay. `mask` is as Optax takes it."""

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        if rate:
            factor = rate * schedule(state.count)

            def decay(is_on: bool, some: Any, weights: Any) -> Any:
                return jax.tree.map(lambda u, p: u - factor * p, some, weights) if is_on else some

            chosen = mask(params) if callable(mask) else mask
            updates = jax.tree.map(decay, True if chosen is None else chosen, updates, params)
        return updates, optax.ScaleByScheduleState(state.count + 1)

    return optax.GradientTransformation(
        lambda _: optax.ScaleByScheduleState(jnp.zeros((), jnp.int32)), update
    )
