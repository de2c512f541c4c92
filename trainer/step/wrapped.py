"""What meshfit asks of any Optax optimizer, and reads from its state."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from meshfit import trees
from meshfit.errors import UsageError
from meshfit.model.spec import strong
from meshfit.trees import PyTree

_REFUSED = {
    (optax.contrib.DifferentiallyPrivateAggregateState,): (
        "needs each example's gradient, as DP-SGD does, but meshfit gives it their mean. Nothing "
        "would be private. Use another."
    ),
    (optax.LookaheadState,): (
        "is optax.lookahead, which needs two copies of the parameters. Use another, or ema_decay."
    ),
}


# The extra arguments that optimizers take, in the order in which they are tried: the loss; none;
# and those of a line search, of Sophia and of opaque SAM.
_ARGUMENTS = (("value",), (), ("value", "grad", "value_fn"), ("obj_fn",), ("grad_fn",))
# Gives the batch's loss and its gradients, at other values of the parameters.
LossAndGrads = Callable[[PyTree], tuple[jax.Array, PyTree]]


class Optimizer:
    """The user's optimizer, tried on shapes first, so that what cannot work is refused in words."""

    def __init__(
        self, given: object, params: PyTree, takes_clock: bool = False, is_own: bool = False
    ) -> None:
        """`is_own` if it is the config's. With `takes_clock` it is told the run's steps so far."""
        if isinstance(given, optax.MultiSteps):
            given = optax.GradientTransformationExtraArgs(given.init, given.update)
        if not isinstance(given, optax.GradientTransformation):
            raise UsageError(
                f"The optimizer is a {type(given).__name__}. In make_optimizer or a Phase, give an "
                "Optax transformation, such as optax.adam(1e-3)."
            )
        self._given, self._takes_clock = optax.with_extra_args_support(given), takes_clock
        self._arguments: tuple[str, ...] = ()
        state = self._try_init(params)
        for kinds, reason in _REFUSED.items():
            if _parts(state, *kinds):
                raise UsageError(f"The optimizer {reason}")
        # Some widen their state in the first update, which would change the step's signature.
        is_steady = is_own and self._keeps_dtypes(params)
        self._dtypes = _dtypes(state if is_steady else self._try_update(state, params))
        if len(self._dtypes) != len(jax.tree.leaves(state)):
            raise UsageError(
                "The optimizer's state changes its structure in an update, as optax.monitor's "
                "does. Leave that part out."
            )

    def _try_init(self, params: PyTree) -> PyTree:
        return jax.eval_shape(lambda p: jax.tree.map(strong, self._given.init(p)), params)

    def _keeps_dtypes(self, params: PyTree) -> bool:
        """Tries one array of each shape and dtype, since thousands take seconds to trace."""
        few = dict({(x.shape, x.dtype): (n, x) for n, x in trees.named(params).items()}.values())
        try:
            state = self._try_init(few)
            return _dtypes(self._try_update(state, few)) == _dtypes(state)
        except ValueError:  # Its options may name every parameter, as a mask does.
            return False

    def _try_update(self, state: PyTree, params: PyTree) -> PyTree:
        """The shapes of the next state. It finds the extra arguments too, since a chain takes any
        and hands them on, so that signatures do not tell."""

        def update(grads: PyTree, state: PyTree, params: PyTree) -> PyTree:
            loss = jnp.zeros((), trees.total_dtype())
            return self._update(grads, state, params, loss, lambda at: (loss, at), None)[1]

        errors, clocks = [], [True, False] if self._takes_clock else [False]
        # A wrapper of the user's may take no argument that it does not know.
        for self._takes_clock, self._arguments in itertools.product(clocks, _ARGUMENTS):
            try:
                return jax.eval_shape(lambda *given: update(*given), params, state, params)
            except (TypeError, ValueError, AssertionError) as error:
                errors.append(error)
        raise UsageError(
            f"The optimizer cannot take a step: {errors[0]}. meshfit gives it the gradients and "
            "the parameters, and if need be `value`, `grad`, `value_fn`, `obj_fn` or `grad_fn`."
        ) from errors[0]

    def _update(
        self,
        grads: PyTree,
        state: PyTree,
        params: PyTree,
        loss: jax.Array,
        again: LossAndGrads,
        clock: jax.Array | None,
    ) -> tuple[PyTree, PyTree]:
        dtype = jnp.finfo(trees.wide(jnp.result_type(*jax.tree.leaves(params)))).dtype
        grads, value_fn = _downhill(grads), _differentiable(again, dtype)
        offered = {"value": loss.astype(dtype), "grad": grads, "value_fn": value_fn}
        offered |= {"obj_fn": value_fn, "grad_fn": lambda at, _: _downhill(again(at)[1])}
        extra = {name: offered[name] for name in self._arguments}
        if self._takes_clock:
            extra["clock"] = clock
        return self._given.update(grads, state, params, **extra)

    def _settled(self, state: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(state)
        return jax.tree.unflatten(structure, map(strong, leaves, self._dtypes))

    def init(self, params: PyTree) -> PyTree:
        return self._settled(self._given.init(params))

    def update(
        self,
        grads: PyTree,
        state: PyTree,
        params: PyTree,
        loss: jax.Array,
        again: LossAndGrads,
        clock: jax.Array,
        scale: jax.Array,
    ) -> tuple[PyTree, PyTree]:
        """The updates, multiplied by `scale`, and the next state."""
        updates, after = self._update(grads, state, params, loss, again, clock)
        updates = jax.tree.map(lambda x: (x * scale).astype(jnp.result_type(x)), updates)
        return updates, self._settled(_slowed(state, after, scale))


def _downhill(grads: PyTree) -> PyTree:
    """For a complex weight, the way down is against the conjugate of what JAX gives."""
    return jax.tree.map(jnp.conj, grads)


def _differentiable(again: LossAndGrads, dtype: DTypeLike) -> Callable[[PyTree], jax.Array]:
    """The loss as a function whose derivative is the step's own, microbatches and all."""

    @jax.custom_jvp
    def loss(params: PyTree) -> jax.Array:
        return again(params)[0].astype(dtype)

    @loss.defjvp
    def _(given: tuple[PyTree], tangents: tuple[PyTree]) -> tuple[jax.Array, jax.Array]:
        value, grads = again(*given)
        slopes = jax.tree.map(lambda g, t: (g * t).real.sum(dtype=dtype), grads, tangents[0])
        return value.astype(dtype), optax.tree.sum(slopes)

    return lambda params: loss(params)


def _slowed(before: PyTree, after: PyTree, scale: jax.Array) -> PyTree:
    """A schedule-free optimizer has weights of its own, which must move by the same share."""

    def slow(old: PyTree, new: PyTree) -> PyTree:
        if not is_part(new):
            return new
        z = jax.tree.map(lambda a, b: b + (scale - 1) * (b - a), old.z, new.z)
        return new._replace(z=z)

    def is_part(node: object) -> bool:
        return isinstance(node, optax.contrib.ScheduleFreeState)

    return jax.tree.map(slow, before, after, is_leaf=is_part) if is_schedule_free(after) else after


def require_scalable(opt_state: PyTree) -> None:
    """Refuses an optimizer whose updates cannot be scaled."""
    if any(part.cache is not None for part in _parts(opt_state, optax.contrib.SAMState)):
        raise UsageError(
            "run.learning_rate_scale cannot be used with sam, whose updates also undo its probing "
            "steps. Give sam opaque_mode=True."
        )


def _dtypes(tree: PyTree) -> list[DTypeLike]:
    return [x.dtype for x in jax.tree.leaves(tree)]


def _parts(opt_state: PyTree, *kinds: type) -> list[Any]:
    nodes = jax.tree.leaves(opt_state, lambda node: isinstance(node, kinds))
    return [node for node in nodes if isinstance(node, kinds)]


def has_updated(old: PyTree, new: PyTree, params: PyTree) -> jax.Array | None:
    """Whether a step was an update. None if every step is one, for some of `params` at least."""
    kinds = (optax.MultiStepsState, optax.ApplyEvery, optax.contrib.SAMState)

    def answer(before: Any, after: Any) -> jax.Array:
        if isinstance(after, optax.MultiStepsState):
            inner = has_updated(before.inner_opt_state, after.inner_opt_state, after.acc_grads)
            return (after.gradient_step != before.gradient_step) & (inner is None or inner)
        return (after.count if isinstance(after, optax.ApplyEvery) else after.steps_since_sync) == 0

    parts = _parts(new, *kinds)
    held = [
        getattr(part, name, None) for part in parts for name in ("acc_grads", "grad_acc", "cache")
    ]
    if len(jax.tree.leaves(held)) < len(jax.tree.leaves(params)):
        return None
    return jnp.stack(list(map(answer, _parts(old, *kinds), parts))).any()


def is_schedule_free(opt_state: PyTree) -> bool:
    return bool(_parts(opt_state, optax.contrib.ScheduleFreeState))


def evaluation_params(opt_state: PyTree, params: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """The parameters, by path, that a schedule-free optimizer wants evaluated in their place."""
    return {
        name: optax.contrib.schedule_free_eval_params(part._replace(z=z), params[name]).astype(
            params[name].dtype
        )
        for part in _parts(opt_state, optax.contrib.ScheduleFreeState)
        for name, z in trees.named(part.z).items()
    }


def injected_rate(opt_state: PyTree) -> jax.Array | None:
    """The learning rate of an optimizer made with `optax.inject_hyperparams`."""
    rates = [
        x for n, x in trees.named(opt_state).items() if n.endswith("hyperparams/learning_rate")
    ]
    return rates[0] if len(rates) == 1 else None
