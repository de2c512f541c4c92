"""The warning of a (rows, 1) array that is broadcast against a (rows,) one."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import configure, hazards, make

ROWS = 6  # As many as there are features.
DATA = {"x": np.ones((12, ROWS), "f"), "y": np.ones(12, "f")}


def trainer_for(function, **changes):
    def loss(model, batch, ctx):
        return function(model(batch["x"]), batch["y"], batch["x"])

    config = configure(**{"devices": 1, "batch_size": ROWS, **changes})
    return make(config, lambda rngs: nnx.Linear(ROWS, 1, rngs=rngs), DATA, loss)


MISTAKES = [
    lambda out, y, x: (out - y) ** 2,
    lambda out, y, x: jnp.abs(y - out).mean(),
    lambda out, y, x: optax.sigmoid_binary_cross_entropy(out, y),
    lambda out, y, x: optax.huber_loss(out, y).sum(),
    lambda out, y, x: jnp.where(y > 0, out, 0).mean(),
    lambda out, y, x: ((out * x).sum(1, keepdims=True) - y) ** 2,
    lambda out, y, x: jax.checkpoint(lambda a, b: a * b)(out, y),
    lambda out, y, x: {"loss": out**2, "accuracy": (out > 0) == y},
    lambda out, y, x: (out.reshape(ROWS, 1) - y) ** 2,
]


@pytest.mark.parametrize("function", MISTAKES)
def test_a_mistake_is_named_with_its_line(function):
    (warning,) = hazards(trainer_for(function))
    assert warning.startswith(f"{__file__}:{function.__code__.co_firstlineno} broadcasts")
    assert "(6, 1) against one of shape (6,), which gives (6, 6)" in warning


def test_tokens_that_are_flattened_count_as_rows():
    (warning,) = hazards(trainer_for(lambda out, y, x: (jnp.tile(out, (6, 1)) - x.ravel()).mean()))
    assert "(36, 36)" in warning


def test_the_start_warns_under_any_layout():
    with pytest.warns(UserWarning, match=r"gives \(6, 6\)"):
        trainer_for(MISTAKES[0], strategy="pmap", devices=3, microbatches=2).fit()


def ranking(out, y, x):
    scores = out[:, 0]
    column = scores[:, None]
    return nnx.relu(1 - (column - scores))


def distances(out, y, x):
    z = out * x
    own = (z**2).sum(1, keepdims=True)
    return own + (x**2).sum(1) - 2 * z @ x.T


@pytest.mark.parametrize(
    "function",
    [
        lambda out, y, x: (out[:, 0] - y) ** 2,
        lambda out, y, x: (out - y[:, None]) ** 2,
        lambda out, y, x: (out - y[None, :]) ** 2,
        lambda out, y, x: (out - out.T) ** 2,
        lambda out, y, x: (out[:, 0][:, None] - y) ** 2,
        lambda out, y, x: (out * x) @ x.T * (y[:, None] == y),
        lambda out, y, x: jnp.sin(out * jnp.arange(6.0)),
        lambda out, y, x: out * x.mean(0),
        ranking,
        distances,
    ],
)
def test_pairs_that_are_meant_and_features_as_many_as_the_rows_are_not(function):
    assert hazards(trainer_for(function)) == []
