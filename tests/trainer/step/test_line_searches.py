"""Optimizers that call the loss again, against a plain Optax loop."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from support import MLP, assert_close, configure, fit, regression

DATA = regression(12)
SGD = optax.sgd(0.1)
OPTIMIZERS = {
    "lbfgs": optax.lbfgs,
    "backtracking": lambda: optax.chain(optax.sgd(9.0), optax.scale_by_backtracking_linesearch(9)),
    "sophia": lambda: optax.contrib.sophia(0.01, update_interval=1),
    "sam": lambda: optax.contrib.sam(SGD, optax.sgd(0.5), opaque_mode=True),
}


def error(model, batch, ctx=None):
    return ((model(batch["x"]) - batch["y"]) ** 2).mean()


def spread(model, batch, ctx=None):
    return (model(batch["x"]) - batch["y"]).std()


def plain(name, loss, steps):
    graph, params, rest = nnx.split(MLP(nnx.Rngs(0)), nnx.Param, ...)
    optimizer, params = OPTIMIZERS[name](), nnx.to_pure_dict(params)

    def value_fn(params):
        return loss(nnx.merge(graph, params, rest, copy=True), DATA)

    @jax.jit
    def step(params, state):
        value, grad = jax.value_and_grad(value_fn)(params)
        extra = {
            "sophia": {"obj_fn": value_fn},
            "sam": {"grad_fn": lambda at, _: jax.grad(value_fn)(at)},
        }.get(name, {"value": value, "grad": grad, "value_fn": value_fn})
        updates, state = optimizer.update(grad, state, params, **extra)
        return optax.apply_updates(params, updates), state

    state = jax.device_get(jax.jit(optimizer.init)(params))
    for _ in range(steps):
        params, state = step(params, state)
    return jax.device_get(params)


@pytest.mark.parametrize(
    ("name", "strategy", "microbatches", "loss"),
    [
        ("lbfgs", "pmap", 2, error),
        ("lbfgs", "fsdp", 3, spread),
        ("backtracking", "zero1", 2, error),
        ("sophia", "pmap", 2, error),
        ("sam", "jit", 1, spread),
    ],
)
def test_it_takes_a_plain_loops_steps(name, strategy, microbatches, loss):
    config = configure(strategy, 2, steps=4, batch_size=12, microbatches=microbatches)
    config.steps_per_call = 1
    trainer = fit(config, MLP, DATA, loss, make_optimizer=OPTIMIZERS[name])
    assert_close(jax.device_get(trainer.state.params), plain(name, loss, 4))


def test_the_search_sees_the_steps_own_draws_and_writes_nothing():
    def model(rngs):
        return nnx.Dict(w=nnx.Param(jnp.zeros(())), calls=nnx.Variable(0), drawn=nnx.Variable(0.0))

    def loss(model, batch, ctx):
        model.calls[...] += 1
        model.drawn[...] = 10 + ctx.rngs.normal(())
        return (model.w[...] - model.drawn[...]) ** 2

    def optimizer():
        search = optax.scale_by_zoom_linesearch(20, curv_rtol=1e-3)
        return optax.chain(optax.sgd(0.01), search)

    state = fit(
        configure("jit", 1, batch_size=12), model, DATA, loss, make_optimizer=optimizer
    ).state
    assert state.variables["calls"] == 1
    assert_close(state.params["w"], state.variables["drawn"], 0.02)
