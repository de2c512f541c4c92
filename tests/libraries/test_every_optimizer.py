"""Every optimizer and wrapper that the installed Optax has, against a plain loop."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import assert_close, configure, make

import meshfit

pytestmark = pytest.mark.libraries
STEPS, RATE = 4, 0.05
NOT_ANNOTATED = ("MultiSteps", "dog", "dowg", "monitor", "scale_by_factored_rms")
# Whatever has no return annotation and makes no optimizer. A new name must go in one of the two.
NOT_OPTIMIZERS = (
    *("matrix_inverse_pth_root", "bias_correction", "update_infinity_moment", "update_moment"),
    *("update_moment_per_elem_norm", "schedule_free_eval_params"),
    "hutchinson_estimator_diag_hessian",
)
FOUND = {
    name: thing
    for module in (optax, optax.contrib)
    for name, thing in vars(module).items()
    if name in NOT_ANNOTATED
    or (
        (inspect.isfunction(thing) or hasattr(thing, "func"))
        and name[0] != "_"
        and name not in NOT_OPTIMIZERS
        and any(
            word in str(inspect.signature(thing).return_annotation)
            for word in ("GradientTransformation", "_empty")
        )
    )
}
REFUSED = {
    "differentially_private_aggregate": "each example's gradient",
    "dpsgd": "each example's gradient",
    "lookahead": "two copies",
    "monitor": "changes its structure",
}
# tests/trainer/step/test_line_searches.py has these, which call the loss again.
SEARCHING = ("scale_by_backtracking_linesearch", "scale_by_zoom_linesearch", "sophia")
SGD = optax.sgd(RATE, momentum=0.9)
# For any parameter of that name that has no default.
ARGUMENTS = {
    **dict.fromkeys(["inner", "tx", "opt", "optimizer", "base_optimizer", "fast_optimizer"], SGD),
    **dict.fromkeys(["step_size", "decay", "gamma", "slow_step_size", "max_delta", "eta"], 0.5),
    **dict.fromkeys(["clipping", "threshold", "max_norm", "l2_norm_clip", "noise_multiplier"], 0.1),
    **dict.fromkeys(["max_backtracking_steps", "max_linesearch_steps", "sync_period"], 2),
    **dict.fromkeys(["max_consecutive_errors", "every_k_schedule"], 2),
    **dict.fromkeys(["mask", "freeze_mask"], lambda p: jax.tree.map(lambda x: x.ndim > 1, p)),
    "learning_rate": RATE,
    "step_size_fn": lambda count: 1 / (count + 1),
    "should_transform_fn": lambda step, **_: step % 2 == 0,
    "adv_optimizer": optax.chain(optax.contrib.normalize(), optax.sgd(RATE)),
    "measure": lambda updates: updates,
    "measure_name": "norm",
    "measures": {"norm": optax.tree.norm},
}
BY_NAME = {
    "chain": lambda f: f(optax.clip(0.1), SGD),
    "named_chain": lambda f: f(("clip", optax.clip(0.1)), ("sgd", SGD)),
    "stateless": lambda f: f(lambda updates, params: updates),
    "stateless_with_tree_map": lambda f: f(lambda update, param: update + param),
    "lbfgs": lambda f: f(RATE, linesearch=None),
    "noisy_sgd": lambda f: f(RATE, key=0),
    "add_noise": lambda f: f(0.1, 0.5, key=0),
    "dpsgd": lambda f: f(RATE, 1.0, 1.0, 0),
    "differentially_private_aggregate": lambda f: f(1.0, 1.0, 0),
    "scale_by_learning_rate": lambda f: f(RATE),
    "galore": lambda f: f(RATE, rank=1),
    "scale_by_galore": lambda f: f(rank=1),
    "scale_by_muon": lambda f: optax.masked(
        f(
            weight_dimension_numbers=lambda p: jax.tree.map(
                lambda _: optax.contrib.MuonDimensionNumbers(), p
            )
        ),
        ARGUMENTS["mask"],
    ),
    "freeze": lambda f: f({"kernel": False, "bias": True}),
    "selective_transform": lambda f: f(SGD, freeze_mask={"kernel": False, "bias": True}),
    **dict.fromkeys(
        ["partition", "multi_transform"],
        lambda f: f({"a": SGD, "b": optax.sgd(RATE)}, {"kernel": "a", "bias": "b"}),
    ),
    **dict.fromkeys(
        ["inject_hyperparams", "inject_stateful_hyperparams"], lambda f: f(optax.sgd)(RATE)
    ),
}
# They change how the whole run is evaluated, or take no `value`, so they cannot share a run.
ALONE = ("sam", "schedule_free", "schedule_free_adamw", "schedule_free_sgd")
TOGETHER = [name for name in FOUND if name not in (*REFUSED, *SEARCHING, *ALONE)]
GROUPS = [TOGETHER[i::6] for i in range(6)] + [[name] for name in ALONE]
X = np.random.default_rng(0).normal(size=(8 * STEPS, 4)).astype("f")


def suits(arrangement):
    # Many of them take the sign of a gradient, which rounding to bfloat16 would flip.
    return arrangement["precision"] == "float32" and not arrangement["remat"]


def build(name):
    if name in BY_NAME:
        return BY_NAME[name](FOUND[name])
    parameters = inspect.signature(FOUND[name]).parameters.values()
    made = FOUND[name](**{p.name: ARGUMENTS[p.name] for p in parameters if p.default is p.empty})
    # A bare transformation is not meant to take a step by itself.
    return optax.chain(made, optax.scale(-RATE)) if name.startswith("scale") else made


def side_by_side(names):
    """One optimizer that gives each layer to its own."""
    if names[0] in ALONE:
        return build(names[0])
    parts = {name: optax.with_extra_args_support(build(name)) for name in names}

    def update(grads, state, params, **extra):
        pairs = {n: x.update(grads[n], state[n], params[n], **extra) for n, x in parts.items()}
        return tuple({name: pair[i] for name, pair in pairs.items()} for i in range(2))

    return optax.GradientTransformationExtraArgs(
        lambda params: {name: part.init(params[name]) for name, part in parts.items()}, update
    )


def losses(params, x):
    return sum(((x @ p["kernel"] + p["bias"] - 1) ** 2).mean(-1) for p in params.values())


def trainer_for(names, strategy="jit", **changes):
    def model(rngs):
        return nnx.Dict({name: nnx.Linear(4, 3, rngs=nnx.Rngs(0)) for name in names})

    def loss(model, batch, ctx):
        return losses(nnx.to_pure_dict(nnx.state(model)), batch)

    config = configure(strategy, 2, batch_size=8, steps_per_call=1, **changes)
    return make(config, model, X, loss, make_optimizer=lambda: side_by_side(names))


def plain(names):
    start = nnx.to_pure_dict(nnx.state(nnx.Linear(4, 3, rngs=nnx.Rngs(0))))
    params, optimizer = dict.fromkeys(names, start), side_by_side(names)

    @jax.jit
    def step(params, state, x):
        value, grads = jax.value_and_grad(lambda p: losses(p, x).mean())(params)
        extra = {} if names == ["sam"] else {"value": value}
        updates, state = optimizer.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    state = jax.tree.map(lambda x: jnp.array(x, x.dtype), jax.jit(optimizer.init)(params))
    for x in X.reshape(STEPS, 8, 4):
        params, state = step(params, state, x)
    evaluated = params
    if names[0].startswith("schedule_free"):
        evaluated = optax.contrib.schedule_free_eval_params(state, params)
    return params, losses(evaluated, X).mean()


def test_it_trains_resumes_and_evaluates_as_in_a_plain_loop(group, arrangement, tmp_path):
    options = {"microbatches": arrangement["microbatches"], "workdir": tmp_path}
    for steps in (STEPS - 1, STEPS):
        trainer = trainer_for(group, arrangement["strategy"], steps=steps, **options)
        trainer.fit()
    params, loss = plain(group)
    for name in group:
        try:
            assert_close(trainer.state.params[name], params[name])
        except AssertionError as error:
            raise AssertionError(name) from error
    assert trainer.evaluate("train")["loss"] == pytest.approx(float(loss), 1e-5)


@pytest.mark.parametrize("name", REFUSED)
def test_the_rest_are_refused_with_the_reason(name):
    with pytest.raises(meshfit.UsageError, match=REFUSED[name]):
        trainer_for([name]).fit()
