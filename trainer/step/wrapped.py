"""What meshfit asks of any Optax optimizer, and reads from its state."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from meshfit import trees
from meshfit.errors import UsageError
from meshfit.model.spec import strong

_REFUSED = {
    (optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState): (
        "has a line search, which needs the loss many times a step. Use one without, such as "
        "optax.lbfgs(learning_rate, linesearch=None)."
    ),
    (optax.contrib.DifferentiallyPrivateAggregateState,): (
        "needs each example's gradient, as DP-SGD does, but meshfit gives it their mean. Nothing "
        "would be private. Use another."
    ),
    (optax.LookaheadState,): (
        "is optax.lookahead, which needs two copies of the parameters. Use another, or ema_decay."
    ),
}


class Optimizer:
    """The user's optimizer, tried on shapes first, so that what cannot work is refused in words."""

    def __init__(
        self, given: Any, params: Any, takes_clock: bool = False, is_own: bool = False
    ) -> None:
        """`is_own` if it is the config's. With `takes_clock` it is told the run's steps so far."""
        if isinstance(given, optax.MultiSteps):
            given = optax.GradientTransformationExtraArgs(given.init, given.update)
        if not isinstance(given, optax.GradientTransformation):
            raise UsageError(
                f"The optimizer is a {type(given).__name__}. In make_optimizer or a Phase, give an "
                "Optax transformation, such as optax.adam(1e-3)."
            )
        self._given = optax.with_extra_args_support(given)
        self._takes_value, self._takes_clock = True, takes_clock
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

    def _try_init(self, params: Any) -> Any:
        return jax.eval_shape(lambda p: jax.tree.map(strong, self._given.init(p)), params)

    def _keeps_dtypes(self, params: Any) -> bool:
        """Tries one array of each shape and dtype, since thousands take seconds to trace."""
        few = dict({(x.shape, x.dtype): (n, x) for n, x in trees.named(params).items()}.values())
        try:
            state = self._try_init(few)
            return _dtypes(self._try_update(state, few)) == _dtypes(state)
        except ValueError:  # Its options may name every parameter, as a mask does.
            return False

    def _try_update(self, state: Any, params: Any) -> Any:
        loss = jax.ShapeDtypeStruct((), trees.total_dtype())
        try:
            return jax.eval_shape(lambda *a: self._update(*a)[1], params, state, params, loss)
        except (TypeError, ValueError, AssertionError) as error:
            if not (self._takes_value and _rejects_value(error)):
                raise UsageError(
                    f"The optimizer cannot take a step: {error}. meshfit gives it the gradients, "
                    "the parameters, and the loss as `value`, but no function to call."
                ) from error
        self._takes_value = False
        return self._try_update(state, params)

    def _update(self, grads: Any, state: Any, params: Any, loss: Any, clock: Any = None) -> Any:
        dtype = jnp.finfo(trees.wide(jnp.result_type(*jax.tree.leaves(params)))).dtype
        extra = {"value": loss.astype(dtype)} if self._takes_value else {}
        if self._takes_clock:
            extra["clock"] = clock
        return self._given.update(grads, state, params, **extra)

    def _settled(self, state: Any) -> Any:
        leaves, structure = jax.tree.flatten(state)
        return jax.tree.unflatten(structure, map(strong, leaves, self._dtypes))

    def init(self, params: Any) -> Any:
        return self._settled(self._given.init(params))

    def update(self, grads: Any, state: Any, params: Any, loss: Any, clock: Any) -> tuple[Any, Any]:
        updates, state = self._update(grads, state, params, loss, clock)
        return updates, self._settled(state)


def _dtypes(tree: Any) -> list[Any]:
    return [x.dtype for x in jax.tree.leaves(tree)]


def _rejects_value(error: Exception) -> bool:
    """A chain takes any argument and hands it on, so signatures do not tell."""
    return "unexpected keyword argument 'value'" in str(error)


def _parts(opt_state: Any, *kinds: type) -> list[Any]:
    nodes = jax.tree.leaves(opt_state, lambda node: isinstance(node, kinds))
    return [node for node in nodes if isinstance(node, kinds)]


def has_updated(old: Any, new: Any, params: Any) -> jax.Array | None:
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


def is_schedule_free(opt_state: Any) -> bool:
    return bool(_parts(opt_state, optax.contrib.ScheduleFreeState))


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
