"""`run.learning_rate_scale`, and `ReduceOnPlateau`."""

import jax
import numpy as np
import optax
import pytest
from support import assert_close, configure, make, product, w, zero_weight

import meshfit
from meshfit.callbacks import ReduceOnPlateau
from meshfit.loop.rate_scale import RateScale

ONES = {"x": np.ones(32, "f")}


class Setting(meshfit.Callback):
    every = 2

    def __init__(self, value):
        self.value = value

    def on_step(self, run):
        run.learning_rate_scale = self.value


@pytest.mark.parametrize("methods", [{}, {"make_optimizer": lambda: optax.sgd(1.0)}])
def test_it_applies_from_the_next_step_with_no_compile_and_is_saved(methods, tmp_path, caplog):
    config = configure("jit", 2, steps=3, workdir=tmp_path, log_every=1, steps_per_call=1)
    with jax.log_compiles():
        make(config, zero_weight, ONES, product, **methods).fit([Setting(0.25)])
    assert caplog.text.count("Finished XLA compilation of jit(train_step)") == 1
    config.steps = 4
    (trainer := make(config, zero_weight, ONES, product, **methods)).fit()
    assert w(trainer) == -2.5
    name = "learning_rate_scale" if methods else "learning_rate"
    assert [line.get(name, 1) for line in trainer.history] == [1, 1, 0.25, 0.25]


def test_a_schedule_free_optimizer_takes_it_as_a_rate():
    def train(rate, scale):
        config = configure("jit", 1, steps=5, optimizer__name="schedule_free_sgd")
        config.optimizer.learning_rate = rate
        with (trainer := make(config, zero_weight, ONES, product)).training() as run:
            run.learning_rate_scale = scale
            run.train_on(ONES)
        return trainer.model.w[...]

    assert_close(train(1.0, 0.25), -0.25)


def test_a_plateau_lowers_it_and_counts_afresh_across_a_resume(tmp_path):
    def loss(model, batch, ctx):
        return {"loss": product(model, batch, ctx), "error": np.ones(32)}

    for steps in (4, 8):
        config = configure("jit", 1, steps=steps, workdir=tmp_path, log_every=1)
        trainer = make(config, zero_weight, ONES, loss)
        trainer.fit([ReduceOnPlateau("error", factor=0.5, patience=2)])
    rates = [1, 1, 1, 0.5, 0.5, 0.25, 0.25, 0.125]
    assert [line["learning_rate"] for line in trainer.history] == rates
    assert w(trainer) == -sum(rates)


def test_mistakes_are_named():
    class Editing(meshfit.Callback):
        def on_step(self, run):
            run.trainer.config.optimizer.learning_rate /= 2

    def trainer(**methods):
        return make(configure("jit", 1, steps=2), zero_weight, ONES, product, **methods)

    with pytest.warns(match="config.optimizer.learning_rate changed.*run.learning_rate_scale"):
        trainer().fit([Editing()])
    with pytest.raises(meshfit.UsageError, match="learning_rate_scale=nan.*at least 0"):
        trainer().fit([Setting(np.nan)])
    sam = optax.contrib.sam(optax.sgd(1.0), optax.sgd(1.0))
    with pytest.raises(meshfit.UsageError, match="opaque_mode=True"):
        trainer(make_optimizer=lambda: sam).fit([Setting(0.5)])
    with pytest.raises(meshfit.UsageError, match="factor=2"):
        ReduceOnPlateau(factor=2)


def test_hosts_that_have_stepped_with_different_scales_are_refused():
    (trainer := make(configure("jit", 1, steps=2), zero_weight, ONES, product)).fit()
    scale = RateScale(trainer._engine)
    scale.agree([[], [[2, 0.5]]])
    assert trainer.state.learning_rate_scale == 0.5
    for by_host in ([[], [[1, 0.25]]], [[[2, 0.25]], [[2, 0.1]]]):
        with pytest.raises(meshfit.RunError, match="Set it on every host"):
            scale.agree(by_host)


def test_a_loop_that_changes_nothing_hears_nothing(recwarn):
    trainer = make(configure("jit", 1, steps=2, log_every=1), zero_weight, ONES, product)
    with trainer.training() as run:
        while not run.finished:
            run.train_on(ONES)
    assert w(trainer) == -2
    assert not [x for x in recwarn if "changed during" in str(x.message)]


def test_the_evaluation_that_ends_a_shorter_run_does_not_count_as_a_plateau(tmp_path):
    for steps in (3, 8):
        config = configure("jit", 1, steps=steps, workdir=tmp_path, eval_every=2)
        trainer = make(
            config, zero_weight, ONES, product, make_data=lambda: {"train": ONES, "test": ONES}
        )
        trainer.fit([ReduceOnPlateau(factor=0.5, patience=2, min_delta=100)])
    assert w(trainer) == -(6 + 2 * 0.5)


def test_the_scale_may_come_from_an_optax_schedule():
    trainer = make(configure("jit", 1, steps=3), zero_weight, ONES, product)
    trainer.fit([Setting(optax.linear_schedule(1.0, 0.0, 4)(2))])
    assert w(trainer) == -2.5
