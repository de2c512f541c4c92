"""The optimizer that `config.optimizer` describes."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from meshfit import trees
from meshfit.configs.patterns import matches
from meshfit.errors import UsageError, suggest
from meshfit.step import norms


@dataclasses.dataclass(frozen=True)
class Group:
    pattern: str  # Empty for the parameters that are in none.
    weight_decay: float
    learning_rate_scale: float = 1.0
    start: int = 0

    def scaled(self, array: jax.Array) -> jax.Array:
        return array if self.learning_rate_scale == 1 else array * self.learning_rate_scale

    def once_started(self, now: Any, array: jax.Array) -> jax.Array:
        """Zeros until `start` steps are done."""
        return jnp.where(now >= self.start, array, 0) if self.start else array


def group_of(options: ConfigDict, path: str) -> Group:
    found = (pair for pair in options.groups if matches(pair[0], path))
    pattern, own = next(found, ("", {}))
    return Group(pattern, **{"weight_decay": options.weight_decay, **own})


# Those of optax.contrib whose updates are proportional to the rate.
_LINEAR = ("muon", "ademamix", "simplified_ademamix", "adopt", "acprop")


def make_schedule(options: ConfigDict, total_steps: Callable[[], int]) -> optax.Schedule:
    """`total_steps` is called only to trace a decay, since counting epochs needs the data."""
    peak, warmup, final = options.learning_rate, options.warmup_steps, options.final_scale

    def schedule(count: Any) -> Any:
        pieces = {0: optax.linear_schedule(0.0, peak, warmup)} if warmup else {}
        pieces[warmup] = optax.constant_schedule(peak)
        if options.schedule != "constant":
            left = max(total_steps() - warmup, 1)
            steps = min(options.decay_steps or left, left)
            pieces[warmup + left - steps] = (
                optax.cosine_decay_schedule(peak, steps, final)
                if options.schedule == "cosine"
                else optax.linear_schedule(peak, final * peak, steps)
            )
        return optax.join_schedules(list(pieces.values()), list(pieces)[1:])(count)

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
    alias = aliases[options.name]
    # A group's updates are scaled, which is a scaled rate only where they are linear in it.
    linear = {*vars(optax), *_LINEAR} - {"fromage", "lbfgs"}
    if options.groups and options.name not in linear:
        raise UsageError(
            f"optimizer.groups cannot scale the rate of {options.name!r}. Use another optimizer, "
            "or optax.partition in make_optimizer."
        )
    return alias


def make_optimizer(
    options: ConfigDict, schedule: optax.Schedule, every: int = 1
) -> optax.GradientTransformation:
    """Its state has the same structure whatever the rate, schedule, decay, clipping and groups, so
    a resumed run can change them. It is for a phase that runs once in `every` steps."""
    alias, arguments = find_alias(options), options.options.to_dict()
    accepted = inspect.signature(alias).parameters
    # Optax's own decay differs from alias to alias, and some of them ignore their mask.
    if "weight_decay" in accepted:
        arguments["weight_decay"] = 0.0
    mask = arguments.get("mask", arguments.get("weight_decay_mask", _decayed))

    def inner(ahead: Any = None) -> optax.GradientTransformationExtraArgs:
        """`ahead` is how far the schedule is ahead of the optimizer's own count."""
        rate = schedule if ahead is None else lambda count: schedule(count + ahead)
        return optax.with_extra_args_support(alias(rate, **arguments))

    try:
        plain = inner()
    except TypeError as error:
        raise UsageError(
            f"optimizer.name={options.name!r} cannot be built from the config: {error}. Give what "
            "is missing in optimizer.options, or override make_optimizer."
        ) from None

    def init(params: Any) -> Any:
        count = optax.ScaleByScheduleState(jnp.zeros((), jnp.int32))
        return optax.EmptyState(), plain.init(params), count

    def update(grads: Any, state: Any, params: Any = None, clock: Any = None, **more: Any) -> Any:
        count = state[2].count
        now = count if clock is None else clock
        groups = trees.map_named(lambda name, _: group_of(options, name), grads)
        grads = jax.tree.map(lambda g, x: g.once_started(now, x), groups, grads)
        grads = _clip(grads, options.clip_norm) if options.clip_norm else grads
        first = plain if clock is None else inner(clock - count)
        updates, moments = first.update(grads, state[1], params, **more)
        for start in sorted({group.start for group in jax.tree.leaves(groups)} - {0}):
            # These count from their own start, as a new optimizer would.
            missed = jnp.minimum(start // every, count)
            late = inner(now - count + missed).update(
                grads, _set_back(state[1], missed), params, **more
            )
            names = {n: group.start == start for n, group in trees.named(groups).items()}
            kept = jax.tree.map(functools.partial(jnp.where, now >= start), late[1], state[1])
            updates, moments = _take(names, late[0], updates), _take(names, kept, moments)
        if any(group.weight_decay for group in jax.tree.leaves(groups)):
            updates = _decay(updates, params, groups, schedule(now), mask)
        updates = jax.tree.map(lambda g, x: g.once_started(now, g.scaled(x)), groups, updates)
        return updates, (state[0], moments, optax.ScaleByScheduleState(count + 1))

    return optax.GradientTransformationExtraArgs(init, update)


def rates(
    options: ConfigDict, schedule: optax.Schedule, names: Iterable[str]
) -> Callable[[Any], dict[str, Any]]:
    """Gives the rates to log for these parameters, from the steps done."""
    used = {group_of(options, name) for name in names}
    groups = sorted((group for group in used if group.pattern), key=lambda group: group.pattern)

    def at(now: Any) -> dict[str, Any]:
        rate = jnp.asarray(schedule(now))
        own = {f"learning_rate/{g.pattern}": g.once_started(now, g.scaled(rate)) for g in groups}
        return {"learning_rate": rate, **own}

    return at


def _set_back(state: Any, steps: jax.Array) -> Any:
    return trees.map_named(lambda n, x: x - steps if n.split("/")[-1] == "count" else x, state)


def _take(chosen: dict[str, bool], new: Any, old: Any) -> Any:
    """`old`, with `new`'s arrays for the chosen parameters. Optax nests them under other names."""
    others = trees.named(new)

    def pick(name: str, array: jax.Array) -> jax.Array:
        keys = name.split("/")
        tails = ("/".join(keys[i:]) for i in range(len(keys)))
        return others[name] if next((chosen[t] for t in tails if t in chosen), False) else array

    return trees.map_named(pick, old)


def _clip(grads: Any, most: float) -> Any:
    """Optax's `clip_by_global_norm` squares in the gradient's own dtype, which overflows."""
    arrays = jax.tree.leaves(grads)
    norm = norms.from_squares(norms.squares(arrays), norms.squares(arrays, shrunk=True))
    excess = jnp.maximum(norm / most, 1)
    return jax.tree.map(lambda x: (x / excess).astype(x.dtype), grads)


def _decayed(params: Any) -> Any:
    # Stacked layers and attention heads give biases and norms a second axis, hence the names.
    return trees.map_named(
        lambda name, x: x.ndim > 1 and name.rpartition("/")[2] not in ("bias", "scale"), params
    )


def _decay(updates: Any, params: Any, groups: Any, rate: Any, mask: Any) -> Any:
    """AdamW's decay. `mask` is as Optax takes it."""

    def one(group: Group, update: jax.Array, weights: jax.Array) -> jax.Array:
        return update - group.weight_decay * rate * weights if group.weight_decay else update

    def decay(is_on: bool, *parts: Any) -> Any:
        return jax.tree.map(one, *parts) if is_on else parts[1]

    chosen = mask(params) if callable(mask) else mask
    return jax.tree.map(decay, True if chosen is None else chosen, groups, updates, params)
