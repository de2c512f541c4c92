"""The optimizer that `config.optimizer` describes, and what meshfit reads from any optimizer."""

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
    accepted, decay = inspect.signature(alias).parameters, options.weight_decay
    mask = next((name for name in ("mask", "weight_decay_mask") if name in accepted), None)
    if "weight_decay" in accepted:
        arguments["weight_decay"] = decay if mask else 0.0
        if mask:
            arguments, decay = {mask: _decayed, **arguments}, 0.0
    try:
        inner = alias(schedule, **arguments)
    except TypeError as error:
        raise UsageError(
            f"optimizer.name={options.name!r} cannot be built from the config: {error}. Give what "
            "is missing in optimizer.options, or override make_optimizer."
        ) from None
    clip = optax.clip_by_global_norm(options.clip_norm) if options.clip_norm else optax.identity()
    return optax.chain(clip, inner, _decay_weights(decay, schedule))


def _decayed(params: Any) -> Any:
    # Stacked layers and attention heads give biases and norms a second axis, hence the names.
    return trees.map_named(
        lambda name, x: x.ndim > 1 and name.rpartition("/")[2] not in ("bias", "scale"), params
    )


def _decay_weights(rate: float, schedule: optax.Schedule) -> optax.GradientTransformation:
    """AdamW's decay, for the optimizers that have none."""

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        if rate:
            factor = rate * schedule(state.count)
            updates = jax.tree.map(
                lambda u, p, on: u - factor * p if on else u, updates, params, _decayed(params)
            )
        return updates, optax.ScaleByScheduleState(state.count + 1)

    return optax.GradientTransformation(
        lambda _: optax.ScaleByScheduleState(jnp.zeros((), jnp.int32)), update
    )


def _parts(opt_state: Any, *kinds: type) -> list[Any]:
    nodes = jax.tree.leaves(opt_state, lambda node: isinstance(node, kinds))
    return [node for node in nodes if isinstance(node, kinds)]


def refuse_line_search(opt_state: Any) -> None:
    if _parts(
        opt_state, optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState
    ):
        raise UsageError(
            "The optimizer has a line search, which needs the loss many times a step. Use one "
            "without, such as optax.lbfgs(learning_rate, linesearch=None)."
        )


def evaluation_params(opt_state: Any, params: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """The parameters, by path, that a schedule-free optimizer wants evaluated in their place."""
    return {
        name: optax.contrib.schedule_free_eval_params(part._replace(z=z), params[name]).astype(
            params[name].dtype
        )
        for part in _parts(opt_state, optax.contrib.ScheduleFreeState)
        for name, z in trees.named(part.z).items()
    }


def injected_rate(opt_state: Any) -> jax.Array | None:
    """The learning rate of an optimizer made with `optax.inject_hyperparams`."""
    rates = [
        x for n, x in trees.named(opt_state).items() if n.endswith("hyperparams/learning_rate")
    ]
    return rates[0] if len(rates) == 1 else None
