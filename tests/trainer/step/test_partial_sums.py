"""Gradients cross devices once a step, in float32, and are the plain ones."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import (
    MLP,
    assert_close,
    configure,
    fit,
    lowered,
    make,
    mlp,
    plain_loop,
    trained,
    w,
)

import meshfit
from meshfit.planning.traffic import transfers

RNG = np.random.default_rng(0)
TOKENS = {"x": RNG.integers(0, 11, (32, 6)), "y": RNG.integers(0, 11, (32, 6))}


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm, self.mix = nnx.LayerNorm(12, rngs=rngs), nnx.Linear(12, 12, rngs=rngs)

    def __call__(self, x):
        return x + jnp.tanh(self.mix(self.norm(x)))


class Everything(nnx.Module):
    """Each way in which a weight meets the rows. The table is used twice."""

    def __init__(self, rngs):
        self.table = nnx.Embed(11, 12, rngs=rngs)
        self.conv = nnx.Conv(12, 12, 3, rngs=rngs)
        self.depthwise = nnx.Conv(12, 12, 3, feature_group_count=12, rngs=rngs)
        self.blocks = meshfit.layers.Stack(Block, 2, rngs=rngs)
        self.turn = nnx.Param(0.1 * rngs.normal((12, 12)))
        self.either = nnx.Param(0.1 * rngs.normal((12, 12)))

    def __call__(self, tokens):
        x = self.blocks(self.depthwise(self.conv(self.table(tokens))))
        turn, either = self.turn[...], self.either[...]
        x = jax.lax.scan(lambda h, x: (jnp.tanh(h @ turn + x),) * 2, x[:, 0], x.swapaxes(0, 1))[1]
        x = jax.lax.cond(turn[0, 0] < 9, lambda: x @ either, lambda: x).swapaxes(0, 1)
        return self.table.attend(x)


def losses(model, batch, ctx):
    return ((model(batch["x"]) - jax.nn.one_hot(batch["y"], 11)) ** 2).mean((1, 2))


def decayed(model, batch, ctx):
    """A term with no rows, which each device must not add again."""
    return losses(model, batch, ctx) + (model.turn[...] ** 2).sum()


def standardised(model, batch, ctx):
    each = losses(model, batch, ctx)
    return each / each.std()


def repeated(trainer, devices=4):
    """What is sent more than once a step, other than scalars."""
    sent = transfers(lowered(trainer).compile().as_text(), devices)
    return [x for x in sent if x.repeats > 1 and x.devices > 1 and np.prod(x.shape) > 10]


@pytest.mark.parametrize(
    ("strategy", "loss", "changes"),
    [
        ("jit", decayed, {"remat": ("Block",)}),
        ("jit", standardised, {}),
        ("fsdp", decayed, {"strategy__replicas": 2}),
        ("fsdp", losses, {"strategy__stages": 2}),
    ],
)
def test_the_gradients_are_those_of_a_plain_loop(strategy, loss, changes):
    config = configure(strategy, 4, steps=2, batch_size=16, microbatches=2, **changes)
    config.optimizer.update(learning_rate=0.01, options={"momentum": 0.9})
    expected = plain_loop(
        Everything(nnx.Rngs(0)),
        TOKENS,
        lambda model, batch: loss(model, batch, None).mean(),
        16,
        2,
        optax.sgd(0.01, momentum=0.9),
    )
    assert_close(fit(config, Everything, TOKENS, loss).state.params, expected)


def test_microbatches_send_no_gradient_until_the_last():
    config = configure("jit", 4, batch_size=16, microbatches=2, steps_per_call=1, remat=("Block",))
    assert not repeated(make(config, Everything, TOKENS, losses))


def test_dropout_draws_the_same_on_any_devices_and_its_gradients_cross_once():
    changes = {"model": lambda rngs: MLP(rngs, dropout=0.5), "microbatches": 2, "steps_per_call": 1}
    alone, several = (trained(devices=n, **changes) for n in (1, 4))
    assert_close(several.state.params, alone.state.params)
    assert not repeated(mlp(devices=4, **changes))


@pytest.mark.parametrize("memory, is_once", [("1GiB", True), (2000, False)])
def test_a_stage_gathers_its_weights_once_if_they_fit(memory, is_once):
    changes = {"strategy__stages": 2, "strategy__memory": memory, "steps_per_call": 1}
    config = configure("fsdp", 4, batch_size=16, microbatches=4, **changes)
    data = {"x": np.ones((16, 12), np.float32)}

    def model(rngs):
        return meshfit.layers.Stack(Block, 2, rngs=rngs)

    sent = repeated(make(config, model, data, lambda model, batch, ctx: model(batch["x"]) ** 2))
    assert ({x.kind for x in sent} == {"collective-permute"}) == is_once


@pytest.mark.parametrize("stored", [jnp.float32, jnp.bfloat16])
def test_a_sum_of_bfloat16_gradients_over_devices_keeps_float32s_digits(stored):
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.w = nnx.Param(jnp.zeros((1, 1), stored))

    def loss(model, batch, ctx):
        return (batch["x"].astype(jnp.bfloat16) @ model.w[...].astype(jnp.bfloat16)).astype(float)

    # Each is a bfloat16, and their sum is not.
    x = np.float32([[256], [1], [0], [0], [0], [0], [0], [0]])
    trainer = make(configure(steps=1, batch_size=8, log_every=1), Model, {"x": x}, loss)
    trainer.fit()
    assert trainer.history[0]["grad_norm"] == 257 / 8
    assert w(trainer) < 0
