import jax
import pytest
from flax import nnx
from support import assert_close, configure, make, plain_loop, regression

import meshfit


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(16, 16, rngs=rngs)

    def __call__(self, x):
        return nnx.tanh(self.linear(x))


def two_blocks(rngs):
    return nnx.Sequential(Block(rngs), Block(rngs))


def offloading(loss):
    changes = {"optimizer__learning_rate": 0.1, "optimizer__options": {"momentum": 0.9}}
    config = configure(
        "jit", 1, steps=1, batch_size=16, remat=(Block,), offload="activations", **changes
    )
    return make(config, two_blocks, regression(), loss)


def test_a_gradient_penalty_trains_with_offloaded_activations():
    def loss(model, batch, ctx=None):
        slopes = jax.grad(lambda x: model(x).sum())(batch["x"])
        return (slopes**2 + model(batch["x"]) ** 2).mean()

    trainer = offloading(loss)
    trainer.fit()
    expected = plain_loop(two_blocks(nnx.Rngs(0)), regression(), loss, 16, 1)
    assert_close(trainer.state.params, expected)


def test_a_model_that_is_passed_into_a_derivative_is_refused():
    def loss(model, batch, ctx):
        return nnx.grad(lambda m, x: m(x).sum(), argnums=1)(model, batch["x"]) ** 2

    with pytest.raises(meshfit.UsageError, match=r"offload='activations'.*close over"):
        offloading(loss).fit()
