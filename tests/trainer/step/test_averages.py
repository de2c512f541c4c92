"""What follows the optimizer: its decay, the average, and `after_update`."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import Weight, assert_close, configure, fit, w

import meshfit

ZEROS = np.zeros(32, "f")


@pytest.mark.parametrize("name", ["muon", "adadelta", "adamw", "lamb", "lars", "adafactor", "lion"])
def test_weight_decay_is_the_same_for_every_alias(name):
    def model(rngs):
        return nnx.Dict(stack=Weight(jnp.ones((3, 4, 4))), vector=Weight(jnp.ones(4)))

    config = configure(
        devices=1, optimizer={"name": name, "learning_rate": 0.1, "weight_decay": 0.1}
    )
    trainer = fit(config, model, ZEROS, lambda m, b, c: b + 0 * m.stack.w[...].sum())
    assert_close(trainer.state.params, {"stack": {"w": 0.99}, "vector": {"w": 1}})


def test_a_mask_in_the_options_says_what_decays():
    options = {
        "name": "adamw",
        "learning_rate": 1.0,
        "weight_decay": 0.1,
        "options": {"mask": lambda _: {"w": True}},
    }
    trainer = fit(
        configure(devices=1, optimizer=options),
        lambda _: Weight(1.0),
        ZEROS,
        lambda m, b, c: m.w * b,
    )
    assert_close(w(trainer), 0.9)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.MultiSteps(optax.sgd(1.0), 4),
        optax.chain(optax.apply_every(4), optax.sgd(0.25)),
        optax.MultiSteps(optax.MultiSteps(optax.sgd(1.0), 2).gradient_transformation(), 2),
    ],
    ids=["MultiSteps", "apply_every", "nested"],
)
def test_the_average_and_after_update_move_once_for_each_update(optimizer):
    class Counted(Weight):
        def __init__(self, rngs):
            super().__init__()
            self.updates = nnx.Variable(0)

    def count(model, ctx):
        model.updates[...] += 1

    methods = {"make_optimizer": lambda: optimizer, "after_update": count}
    config = configure(devices=1, steps=9, ema_decay=0.5)
    model = fit(config, Counted, ZEROS, lambda m, b, c: b - m.w[...], **methods).model
    assert (model.w[...], model.updates[...]) == (1.25, 2)


class Drifting(Weight):
    def __init__(self, rngs):
        super().__init__()
        self.norm = nnx.BatchNorm(1, momentum=0.0, use_scale=False, use_bias=False, rngs=rngs)


def drift(model, batch, ctx):
    return {"loss": 0 * batch - model.w[...], "normalised": model.norm(batch + model.w[...])}


SIGNS = np.tile([[-1.0], [1.0]], (16, 1))


def test_averaged_weights_meet_averaged_statistics(tmp_path):
    config = configure(devices=1, steps=3, ema_decay=0.5, workdir=tmp_path)
    trainer = fit(config, Drifting, SIGNS, drift)
    # The weight is 1, 2, 3 after each step, and the mean that was measured in it 0, 1, 2.
    assert (trainer.model.w[...], trainer.model.norm.mean[...]) == (2.125, 1.25)
    assert trainer.evaluate("train")["normalised"] == pytest.approx(2.125 - 1.25, 1e-4)
    assert meshfit.read_weights(tmp_path)["norm/mean"][...] == 1.25


@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_schedule_free_optimizer_has_statistics_at_the_weights_that_it_evaluates(
    strategy, microbatches
):
    def model(rngs):
        return nnx.Dict(shift=Weight(), norm=nnx.BatchNorm(1, momentum=0.5, rngs=rngs))

    def loss(model, x, ctx):
        model.norm(model.shift.w + x[:, None])
        return model.shift.w + 0 * x

    optimizer = optax.contrib.schedule_free_sgd(0.5, b1=0.5)
    config = configure(strategy, 2, steps=4, batch_size=8, microbatches=microbatches)
    trainer = fit(config, model, np.zeros(8), loss, make_optimizer=lambda: optimizer)
    weight, mean = jnp.zeros(()), 0.0
    state = optimizer.init(weight)
    for _ in range(4):
        update, state = optimizer.update(jnp.ones(()), state, weight)
        weight += update
        for _ in range(microbatches):
            mean = (mean + optax.contrib.schedule_free_eval_params(state, weight)) / 2
    mean = float(mean)
    assert trainer.model.norm.mean[0] == pytest.approx(mean)
    assert trainer.state.variables["norm"]["mean"][0] != pytest.approx(mean, abs=0.01)


def test_every_step_is_an_update_if_some_weight_takes_it():
    parts = {"each": optax.sgd(1.0), "rare": optax.MultiSteps(optax.sgd(1.0), 4)}
    trainer = fit(
        configure(devices=1, steps=2, ema_decay=0.5),
        lambda _: nnx.Dict(each=Weight(), rare=Weight()),
        ZEROS,
        lambda m, b, c: b - m.each.w[...],
        make_optimizer=lambda: optax.partition(parts, {name: name for name in parts}),
    )
    assert trainer.model.each.w[...] == 1.25
