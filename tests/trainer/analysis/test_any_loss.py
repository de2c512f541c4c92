"""Losses that are composed at random, on random layouts, against a plain one-device loop."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import assert_close, configure, make

from meshfit import Mean, metrics

WIDTH = 4


@jax.custom_vjp
def centred_backward(y):
    return y


centred_backward.defvjp(lambda y: (y, None), lambda _, g: (g - g.mean(0),))


@jax.custom_vjp
def clipped_backward(y):
    return y


clipped_backward.defvjp(lambda y: (y, None), lambda _, g: (jnp.clip(g, -0.01, 0.01),))


def scanned(y, x, m):
    return jax.lax.scan(lambda h, c: (jnp.tanh(h + c), h), y[:, 0], y.T)[1].T


def scanned_over_rows(y, x, m):
    return jax.lax.scan(lambda h, row: (jnp.tanh(h + row), h + row), y[0], y)[1]


def running(y, x, m):
    m.centre[...] = 0.5 * m.centre[...] + 0.5 * jax.lax.stop_gradient(y.mean(0))
    return y - m.centre[...]


def counted(y, x, m):
    m.calls[...] += 1
    return y / m.calls[...]


def largest(y, x, m):
    m.centre[...] = jnp.maximum(m.centre[...], x.max(0))
    return y


# Each takes the activations, the inputs and the model, and keeps the activations' shape.
APART = [
    lambda y, x, m: m.second(jax.nn.relu(y)),
    lambda y, x, m: jax.nn.log_softmax(y) + x,
    lambda y, x, m: jnp.cumsum(jnp.sort(y, 1), 1) / 2,
    lambda y, x, m: m.second(y.reshape(len(y), 1, WIDTH)).reshape(-1, 2).reshape(len(y), -1),
    lambda y, x, m: jnp.subtract(*jnp.split(m.second(jnp.concatenate([y, x])), 2)),
    lambda y, x, m: y + jnp.take_along_axis(y, x.argmax(1)[:, None], 1),
    lambda y, x, m: jax.vmap(lambda row, i: row.at[i].set(0))(y, x.argmin(1)),
    lambda y, x, m: jax.lax.cond(m.calls[...] > 0, jnp.sin, jnp.cos, y),
    lambda y, x, m: jax.checkpoint(lambda y: jnp.tanh(y @ m.second.kernel[...]))(y),
    lambda y, x, m: y + jax.grad(lambda y: jnp.tanh(m.second(y)).sum())(y),
    lambda y, x, m: jax.lax.map(lambda row: row / (1 + row @ row), y),
    lambda y, x, m: clipped_backward(y),
    scanned,
    counted,
]
MIXING = [
    lambda y, x, m: (y - y.mean(0)) / jnp.sqrt(y.var(0) + 1),
    lambda y, x, m: y * 8 / len(y),
    lambda y, x, m: y + jnp.arange(len(y))[:, None] / 10,
    lambda y, x, m: y + np.linspace(0, 1, len(y))[:, None],
    lambda y, x, m: y * jnp.roll(x, 1, 0),
    lambda y, x, m: y + y[jnp.argsort(x[:, 0])],
    lambda y, x, m: jax.nn.softmax(y @ y.T) @ y,
    lambda y, x, m: y - y[0],
    lambda y, x, m: y[::-1] + x,
    lambda y, x, m: y + jnp.cumsum(x, 0) / 4,
    lambda y, x, m: y + jnp.median(y, 0),
    lambda y, x, m: jax.lax.cond(x.sum() > 0, jnp.sin, jnp.cos, y),
    lambda y, x, m: y if len(y) > 4 else 2 * y,
    lambda y, x, m: y * jax.pure_callback(lambda x: x / abs(x).max(), x, x),
    lambda y, x, m: y + jax.random.normal(jax.random.key(0), y.shape),
    lambda y, x, m: y + jax.ops.segment_sum(y, x.argmax(1), WIDTH)[x.argmax(1)] / 4,
    lambda y, x, m: y @ clipped_backward(m.second.kernel[...]),
    lambda y, x, m: y.reshape(WIDTH, -1).T,
    lambda y, x, m: m.mixer(y),
    lambda y, x, m: centred_backward(y),
    scanned_over_rows,
    running,
    largest,
]
# What the loss returns, and the scalar that a plain loop would write for it.
ENDINGS = [
    (lambda e, x: e, lambda e, x: e.mean()),
    (lambda e, x: e.mean(), lambda e, x: e.mean()),
    (lambda e, x: e.sum() / 32, lambda e, x: e.sum() / 32),
    (
        lambda e, x: Mean(e, x**2) + e.mean(),
        lambda e, x: (e * x**2).sum() / (x**2).sum() + e.mean(),
    ),
    (lambda e, x: jnp.sqrt(e.mean()), lambda e, x: jnp.sqrt(e.mean())),
    (lambda e, x: e.max(), lambda e, x: e.max()),
]


class Mixer(nnx.Module):
    def __init__(self, rngs):
        self.before, self.after = (nnx.Linear(WIDTH, WIDTH, rngs=rngs) for _ in range(2))

    def __call__(self, y):
        y = jnp.tanh(self.before(y))
        return self.after(y - y.mean(0))


def model(rngs):
    first, second = (nnx.Linear(WIDTH, WIDTH, rngs=rngs) for _ in range(2))
    centre, calls = nnx.Variable(jnp.zeros(WIDTH)), nnx.Variable(jnp.zeros(()))
    return nnx.Dict(first=first, second=second, mixer=Mixer(rngs), centre=centre, calls=calls)


@pytest.mark.slow
@pytest.mark.newer_jax
@pytest.mark.parametrize("seed", range(int(os.environ.get("MESHFIT_TEST_LOSSES", 12))))
def test_a_step_and_an_evaluation_are_those_of_a_plain_loop(seed):
    rng = np.random.default_rng(seed)

    def pick(options):
        return options[rng.integers(len(options))]

    layers = [pick(MIXING if rng.random() < 0.35 else APART) for _ in range(3)]
    ending, plain_ending = pick(ENDINGS[:2] + ENDINGS)
    devices, microbatches = pick([2, 3, 4]), pick([1, 2, 3])
    size = pick([devices * microbatches * pick([1, 2]), int(rng.integers(3, 14))])
    data = rng.normal(size=(size + int(rng.integers(1, size + 1)), WIDTH)).astype("f")

    def errors(m, x):
        y = functools.reduce(lambda y, layer: layer(y, x, m), layers, m.first(x))
        return jnp.tanh(y - 0.5) ** 2

    def loss(m, x, ctx):
        e = errors(m, x)
        return {"loss": ending(e, x), "last": metrics.Collect(e, lambda e: e[:, -1])}

    graph, start, variables = nnx.split(model(nnx.Rngs(0)), nnx.Param, ...)

    def plain(params, x):
        m = nnx.merge(graph, params, variables, copy=True)
        e = errors(m, x)
        return plain_ending(e, x), (e[:, -1], nnx.state(m, nnx.Not(nnx.Param)))

    strategy = pick(["pmap", "pmap", "jit", "zero1", "fsdp"])
    config = configure(strategy, devices, batch_size=size, microbatches=microbatches)
    config.steps_per_call = 1
    trainer = make(config, model, data, loss)
    (value, (last, written)), grads = jax.jit(jax.value_and_grad(plain, has_aux=True))(
        start, data[:size]
    )
    short, (rest, _) = jax.jit(plain)(start, data[size:])

    got = trainer.evaluate("train")
    if not isinstance(ending(data, data), Mean):  # That one is weighed over the whole split.
        assert_close(got["loss"], (value * size + short * len(rest)) / len(data))
    assert_close(np.array(got["last"]), np.concatenate([last, rest]))
    trainer.fit()
    assert_close(trainer.state.params, nnx.to_pure_dict(jax.tree.map(jnp.subtract, start, grads)))
    assert_close(trainer.state.variables, nnx.to_pure_dict(written))
    assert_close(trainer.history[0]["loss"], value)


def route(layer, **changes):
    config = configure("pmap", 2, batch_size=8, **changes)
    trainer = make(config, model, np.zeros((8, WIDTH)), lambda m, x, _: layer(m.first(x), x, m))
    return trainer._engine.program.training_route(trainer._engine.example())


@pytest.mark.parametrize("layer", APART)
@pytest.mark.parametrize("microbatches", [2, 4], ids=["two rows", "one row"])
def test_what_keeps_rows_apart_is_proven(layer, microbatches):
    found = route(layer, microbatches=microbatches)
    assert (found.note, found.is_mapped, found.accumulates) == ("", True, microbatches)


@pytest.mark.parametrize("layer", MIXING)
def test_what_mixes_rows_is_not(layer):
    found = route(layer)
    assert found.note and not found.is_mapped
