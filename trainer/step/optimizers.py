"""The optimizer that `config.optimizer` describes."""

import collections
import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike
from ml_collections import ConfigDict

from meshfit import trees
from meshfit.configs.patterns import matches, select
from meshfit.errors import UsageError
from meshfit.model.spec import Arrays, ModelSpec
from meshfit.step import aliases, cohorts, norms
from meshfit.step.cohorts import Clocks, Cohort
from meshfit.trees import Json, PyTree

# What a cohort has in common: its start, the updates that it has missed, and its stacked axes.
_Likeness = tuple[int, tuple[int, ...], tuple[int, ...]]


@dataclasses.dataclass(frozen=True)
class Group:
    """An item of `optimizer.groups`."""

    pattern: str  # Empty for the parameters that are in none.
    weight_decay: float
    learning_rate_scale: float = 1.0
    start: int = 0

    def scaled(self, array: jax.Array) -> jax.Array:
        return array if self.learning_rate_scale == 1 else array * self.learning_rate_scale

    def once_started(self, now: jax.Array, array: jax.Array) -> jax.Array:
        """Zeros until `start` steps are done."""
        return jnp.where(now >= self.start, array, 0) if self.start else array


def group_of(options: ConfigDict | Json, path: str) -> Group:
    """The group of the parameter at `path`, by `config.optimizer` or a stored copy of it."""
    found = (pair for pair in options.get("groups", ()) if matches(pair[0], path))
    pattern, own = next(found, ("", {}))
    return Group(pattern, **{"weight_decay": options["weight_decay"], **own})


def check_groups(options: ConfigDict, names: Collection[str]) -> None:
    """Refuses a group that would have no parameter."""
    used = {group_of(options, name).pattern for name in names}
    for i, (pattern, _) in enumerate(options.groups):
        select([pattern], names, "optimizer.groups")
        if pattern not in used or pattern in dict(options.groups[:i]):
            raise UsageError(
                f"optimizer.groups: {pattern!r} has no effect, since earlier groups match all of "
                "its parameters, and the first match applies. Put it before them."
            )


def make_schedule(options: ConfigDict, total_steps: Callable[[], int]) -> optax.Schedule:
    """The rate by step. `total_steps` is called only for a decay, since it may need the data."""
    peak, warmup, final = options.learning_rate, options.warmup_steps, options.final_scale

    def schedule(count: ArrayLike) -> ArrayLike:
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


class ConfigOptimizer:
    """The `init` and `update` of the config's optimizer.

    Its state is (`Clocks`, the alias's state, a count) whatever the rate, schedule, decay, clipping
    and groups, so a resumed run can change them.

    Args:
        missed_so_far: Gives the `Clocks` of the state that is about to be trained. Parameters
            whose clocks agree share one call of the alias, so the step is traced to suit.
    """

    def __init__(
        self,
        options: ConfigDict,
        schedule: optax.Schedule,
        spec: ModelSpec,
        missed_so_far: Callable[[], list[np.ndarray]],
    ) -> None:
        self._options, self._schedule, self._missed_so_far = options, schedule, missed_so_far
        self._alias, arguments = aliases.find_alias(options), options.options.to_dict()
        self._stacked_axes = {name: slot.stacked_axes for name, slot in spec.slots.items()}
        self._by_layer = aliases.works_by_layer(options)
        shapes = self._one_layer(spec.nest(spec.abstract_arrays(), spec.trainable))
        for key, mask in arguments.items():
            if key.endswith("mask") and mask is not None:
                arguments[key] = _by_path(key, mask, shapes)
        self._decays = arguments.get("mask", arguments.get("weight_decay_mask", _decayed))
        # Optax's own decay differs from alias to alias, and some of them ignore their mask.
        if "weight_decay" in inspect.signature(self._alias).parameters:
            arguments["weight_decay"] = 0.0
        if options.name == "muon" and self._by_layer:
            arguments["muon_weight_dimension_numbers"] = _hidden_matrices(spec)
        self._arguments = arguments
        try:
            self._plain = self._inner(schedule)
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"optimizer.name={options.name!r} cannot be built from the config: {error}. Give "
                "what is missing in optimizer.options, or override make_optimizer."
            ) from None

    def transformation(self) -> optax.GradientTransformationExtraArgs:
        return optax.GradientTransformationExtraArgs(self.init, self.update)

    def _inner(self, rate: optax.Schedule) -> optax.GradientTransformationExtraArgs:
        arguments, peak = dict(self._arguments), self._options.learning_rate
        if isinstance(own := arguments.get("adam_learning_rate"), int | float) and peak:
            arguments["adam_learning_rate"] = lambda step: rate(step) * (own / peak)
        given = peak if self._options.name in aliases.CONSTANT else rate
        return optax.with_extra_args_support(self._alias(given, **arguments))

    def _one_layer(self, params: PyTree) -> PyTree:
        return trees.map_named(
            lambda name, x: cohorts.layer_of(x, self._stacked_axes.get(name, 0)), params
        )

    def _layers(self, name: str, array: jax.Array) -> tuple[int, ...]:
        """The leading axes of a parameter that the alias must not see."""
        return array.shape[: self._stacked_axes.get(name, 0)] if self._by_layer else ()

    def init(self, params: PyTree) -> optax.OptState:
        arrays, alike = trees.named(params), collections.defaultdict(set)
        for name, array in arrays.items():
            alike[self._layers(name, array)].add(name)
        if any(alike):
            found: Arrays = {}
            for layers, names in alike.items():
                found |= Cohort(names, layers).init(self._plain, params)
            like = jax.eval_shape(self._plain.init, self._one_layer(params))
            moments = trees.map_named(lambda name, _: found[name], like)
        else:
            moments = self._plain.init(params)
        clocks = Clocks(jnp.zeros(len(arrays), jnp.int32))
        return clocks, moments, optax.ScaleByScheduleState(jnp.zeros((), jnp.int32))

    def update(
        self,
        grads: PyTree,
        state: Any,
        params: PyTree = None,
        clock: jax.Array | None = None,
        **extra: object,
    ) -> tuple[PyTree, optax.OptState]:
        """`clock` is the run's steps so far, where a phase or a wrapper leaves some out."""
        options, count = self._options, state[2].count
        now = count if clock is None else clock
        groups = trees.map_named(lambda name, _: group_of(options, name), grads)
        if options.clip_norm:
            counted = jax.tree.map(lambda g, x: g.once_started(now, x), groups, grads)
            grads = _clip(counted, options.clip_norm)
        updates, moments, clocks = self._run_alias(grads, state, params, clock, groups, extra)
        if any(group.weight_decay for group in jax.tree.leaves(groups)):
            decays = self._decays(self._one_layer(params)) if self._decays else True
            updates = _decay(updates, params, groups, self._schedule(now), decays)
        updates = jax.tree.map(lambda g, x: g.once_started(now, g.scaled(x)), groups, updates)
        return updates, (clocks, moments, optax.ScaleByScheduleState(count + 1))

    def _run_alias(
        self,
        grads: PyTree,
        state: Any,
        params: PyTree,
        clock: jax.Array | None,
        groups: PyTree,
        extra: Mapping[str, object],
    ) -> tuple[PyTree, optax.OptState, Clocks]:
        """The alias's updates and state, with each cohort counting from its own start."""
        (missed,), moments, (count,) = state
        now = count if clock is None else clock

        def with_own_count(own: jax.Array) -> optax.GradientTransformationExtraArgs:
            return self._inner(lambda step: self._schedule(step + (now - own)))

        on_time = self._plain if clock is None else with_own_count(count)
        arrays = dict(sorted(trees.named(grads).items()))
        starts = {name: group.start for name, group in trees.named(groups).items()}
        known = [each for each in self._missed_so_far() if len(each) == len(arrays)]
        alike = collections.defaultdict[_Likeness, dict[str, int]](dict)
        for i, (name, array) in enumerate(arrays.items()):
            history = tuple(int(each[i]) for each in known)
            alike[starts[name], history, self._layers(name, array)][name] = i
        if not any(start or any(history) or layers for start, history, layers in alike):
            all_at_once = on_time.update(grads, moments, params, **extra)
            return all_at_once[0], all_at_once[1], Clocks(missed)

        before = trees.named(moments)
        updates, after = dict[str, jax.Array](), dict(before)
        for (start, history, layers), places in alike.items():
            optimizer, given, behind = on_time, before, None
            if start or any(history):
                behind = missed[min(places.values())]
                optimizer = with_own_count(count - behind)
                given = cohorts.set_back(optimizer, before, behind, count)
            cohort = Cohort(places, layers)
            found, own, shared = cohort.update(optimizer, grads, given, params, extra)
            if start:
                own = {name: jnp.where(now >= start, x, before[name]) for name, x in own.items()}
            updates |= found
            after |= own | (shared if behind is None else cohorts.set_forward(shared, behind))
        waiting = now < np.array([starts[name] for name in arrays])
        return (
            trees.map_named(lambda name, _: updates[name], grads),
            trees.map_named(lambda name, _: after[name], moments),
            Clocks(missed + waiting),
        )


def rates(
    options: ConfigDict, schedule: optax.Schedule, names: Iterable[str]
) -> Callable[[jax.Array], Arrays]:
    """Gives the rates to log for these parameters, from the steps done."""
    used = {group_of(options, name) for name in names}
    groups = sorted((group for group in used if group.pattern), key=lambda group: group.pattern)

    def at(now: jax.Array) -> Arrays:
        rate = jnp.asarray(schedule(now))
        own = {f"learning_rate/{g.pattern}": g.once_started(now, g.scaled(rate)) for g in groups}
        return {"learning_rate": rate, **own}

    return at


def _by_path(key: str, mask: Any, shapes: PyTree) -> Callable[[PyTree], PyTree]:
    """A mask as Optax takes it, as a function that also answers for some of the parameters."""
    try:
        flags = trees.named(jax.tree.broadcast(mask(shapes) if callable(mask) else mask, shapes))
    except ValueError as error:
        raise UsageError(
            f"optimizer.options.{key} does not have the structure of the trained parameters: "
            f"{error!s:.300}"
        ) from None
    return lambda params: trees.map_named(lambda name, _: flags[name], params)


def _hidden_matrices(spec: ModelSpec) -> Callable[[PyTree], PyTree]:
    """What Muon orthogonalises. As its authors advise, token tables are left to Adam."""
    tables, kernels = spec.token_tables(), spec.kernel_inputs()

    def axes(name: str, array: jax.Array) -> optax.contrib.MuonDimensionNumbers | None:
        # Attention's heads give its kernels a third axis, and its biases a second.
        inputs, every = kernels.get(name, int(array.ndim == 2)), tuple(range(array.ndim))
        if not 0 < inputs < array.ndim or name in tables or _is_vector(name):
            return None
        return optax.contrib.MuonDimensionNumbers(every[:inputs], every[inputs:])

    return lambda params: trees.map_named(axes, params)


def _clip(grads: PyTree, most: float) -> PyTree:
    """Optax's `clip_by_global_norm` squares in the gradient's own dtype, which overflows."""
    arrays = jax.tree.leaves(grads)
    norm = norms.from_squares(norms.squares(arrays), norms.squares(arrays, shrunk=True))
    excess = jnp.maximum(norm / most, 1)
    return jax.tree.map(lambda x: (x / excess).astype(x.dtype), grads)


def _decayed(params: PyTree) -> PyTree:
    return trees.map_named(lambda name, x: x.ndim > 1 and not _is_vector(name), params)


def _is_vector(name: str) -> bool:
    """Whether it is a bias or a norm's scale, to which attention heads may give a second axis."""
    return name.rpartition("/")[2] in ("bias", "scale")


def _decay(
    updates: PyTree, params: PyTree, groups: PyTree, rate: ArrayLike, mask: PyTree
) -> PyTree:
    """AdamW's decay. `mask` has a flag for each parameter, or one for all."""

    def one(group: Group, update: jax.Array, weights: jax.Array) -> jax.Array:
        return update - group.weight_decay * rate * weights if group.weight_decay else update

    def decay(is_on: bool, *parts: PyTree) -> PyTree:
        return jax.tree.map(one, *parts) if is_on else parts[1]

    return jax.tree.map(decay, mask, groups, updates, params)
