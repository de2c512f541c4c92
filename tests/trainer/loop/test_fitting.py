"""What a trainer does after something has gone wrong, or its config has changed."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import (
    assert_close,
    assert_same,
    configure,
    fit,
    make,
    mlp,
    plain_mlp,
    product,
    regression,
    saved_steps,
    stored_state,
    trained,
    w,
    zero_weight,
)

import meshfit
from meshfit.callbacks import EarlyStopping


class FailOnce(meshfit.Callback):
    def __init__(self, every):
        self.every = every

    def on_step(self, run):
        self.every = None
        raise ZeroDivisionError


def test_a_failing_callback_does_not_cost_the_steps_before_it(tmp_path):
    with pytest.raises(ZeroDivisionError):
        mlp(workdir=tmp_path).fit([FailOnce(6)])
    assert_close(stored_state(tmp_path, 6)["params"], plain_mlp(6))


def test_a_split_that_cannot_be_evaluated_is_found_before_the_first_step():
    trainer = mlp(data={"train": regression(), "test": {"x": regression()["x"]}}, eval_every=5)
    with pytest.raises(KeyError, match="(?s)'y'.*This was in the split 'test'"):
        trainer.fit()
    assert trainer.step == 0


def test_training_without_a_workdir_can_still_be_given_one(tmp_path):
    trainer = trained()
    trainer.config.workdir = tmp_path
    trainer.fit()
    assert_close(stored_state(tmp_path, 6)["params"], plain_mlp(6))


def test_a_seed_set_after_a_look_at_the_model_still_counts():
    trainer = mlp(seed=1)
    assert trainer.step == 0
    trainer.config.seed = 0
    trainer.fit()
    assert_close(trainer.state.params, plain_mlp(6))


def test_the_best_is_remembered_after_a_failed_fit(tmp_path):
    def loss(model, batch, ctx):
        return 0 * model.w * batch + jnp.array([0, 1, 5, 4, 3])[ctx.step]

    checkpoint = {"best": "loss", "keep": 1}
    config = configure(steps=4, eval_every=1, workdir=tmp_path, checkpoint=checkpoint)
    trainer = make(config, zero_weight, {"train": np.ones(32), "val": np.ones(2)}, loss)
    with pytest.raises(ZeroDivisionError):
        trainer.fit([FailOnce(2)])
    trainer.fit()
    assert saved_steps(tmp_path) == [1, 4]


def test_early_stopping_follows_a_later_callback_whose_state_is_numpy(tmp_path):
    class Score(meshfit.Callback):
        def on_step(self, run):
            run.log({"score": np.float32(-run.step), "pair": [np.int8(1), jnp.ones(())]})

        def get_state(self):
            return {"best": np.float32(0.5)}

    trainer = mlp(workdir=tmp_path)
    trainer.fit([EarlyStopping("max:extra/score", patience=2), Score()])
    record = json.loads((tmp_path / "checkpoints/3/meshfit/metadata").read_text())
    assert trainer.step == 3 and record["hooks"]["Score#1"] == {"best": 0.5}


def test_after_update_may_write_a_frozen_modules_statistics():
    def model(rngs):
        return nnx.Dict(online=nnx.BatchNorm(16, rngs=rngs), target=nnx.BatchNorm(16, rngs=rngs))

    def follow(model, ctx):
        model.target.mean[...] = model.online.mean[...]

    def loss(model, batch, ctx):
        return model.online(batch["x"]) - model.target(batch["x"])

    trainer = fit(configure(freeze="target"), model, regression(), loss, after_update=follow)
    assert_close(
        trainer.state.variables["target"]["mean"], 0.01 * regression()["x"][:32].mean(0), 1e-7
    )


def test_a_transform_that_works_in_place_leaves_the_source_alone():
    def halve(example, rng):
        example["x"] /= 2
        return example

    rows = [{"x": np.ones(1)} for _ in range(32)]
    trainer = fit(configure(steps=3), zero_weight, meshfit.data.transform(rows, halve), product)
    assert w(trainer) == -1.5
    assert_same(rows[0], {"x": 1})
