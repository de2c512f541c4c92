"""`trainer.training()` and `run.train_on`."""

import os
import signal

import jax
import numpy as np
import pytest
from support import (
    MLP,
    assert_close,
    configure,
    logged,
    mlp,
    plain_mlp,
    regression,
    saved_steps,
    squared_error,
    trained,
)

import meshfit

DATA = regression()


def rows(step, size=16):
    return {name: x[np.arange(step * size, (step + 1) * size) % 96] for name, x in DATA.items()}


class NoData(meshfit.Trainer):
    def make_model(self, rngs):
        return MLP(rngs)

    loss = staticmethod(squared_error)


def test_it_learns_and_logs_as_fit_does_with_padding_and_across_a_resume(strategy, tmp_path):
    options = {"batch_size": 13, "microbatches": 2, "log_every": 1, "optimizer__learning_rate": 0.1}
    options |= {"optimizer__options": {"momentum": 0.9}, "workdir": tmp_path}
    losses = []
    for steps in (2, 4):
        trainer = NoData(configure(strategy, 3, steps=steps, **options))
        with trainer.training() as run:
            while not run.finished:
                batch = rows(run.step, 13)
                expected = np.mean((trainer.model(batch["x"]) - batch["y"]) ** 2)
                losses.append(run.train_on(batch)["loss"])
                assert losses[-1] == pytest.approx(float(expected), 1e-5)
            assert run.train_on(batch) == {} and run.step == steps
    assert_close(trainer.state.params, plain_mlp(4, 13))
    assert [line["loss"] for line in logged(tmp_path)] == pytest.approx(losses)
    assert trainer.history == logged(tmp_path) and saved_steps(tmp_path) == [2, 4]


def test_a_wrong_batch_is_named_and_the_run_goes_on():
    good = rows(1)
    wrong = {
        "'x' has shape .15, 16., but batch_size=16": good | {"x": good["x"][1:]},
        r"'y' is float32.4. in each row, but was float32.8.": good | {"y": good["y"][:, :4]},
        "'x' is int32": good | {"x": good["x"].astype(int)},
        "'y' is absent": {"x": good["x"]},
        "'name' is <U1, not numbers": good | {"name": np.array(["a"] * 16)},
    }
    with (trainer := mlp(steps=2)).training() as run:
        run.train_on(rows(0))
        for message, batch in wrong.items():
            with pytest.raises(meshfit.UsageError, match=message):
                run.train_on(batch)
        run.train_on(good)
    assert_close(trainer.state.params, plain_mlp(2))


def test_reading_the_model_between_steps_neither_copies_nor_compiles(caplog):
    def addresses(array):
        return [shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards]

    with (trainer := mlp("fsdp")).training() as run:
        run.train_on(rows(0))
        assert trainer.model.up.kernel.shape == (16, 32)
        with jax.log_compiles():
            for step in (1, 2):
                kernel = trainer.model.up.kernel.get_value()
                assert addresses(kernel) == addresses(trainer.state.params["up"]["kernel"])
                run.train_on(rows(step))
    assert "Compiling" not in caplog.text


def test_sigterm_finishes_the_run_and_leaving_the_block_saves(tmp_path):
    with pytest.raises(meshfit.Preempted), mlp(workdir=tmp_path).training() as run:
        while not run.finished:
            if run.step == 2:
                os.kill(os.getpid(), signal.SIGTERM)
            run.train_on(rows(run.step))
    assert saved_steps(tmp_path) == [3]
    assert_close(trained(workdir=tmp_path).state.params, plain_mlp(6))


def test_an_error_in_the_users_loop_costs_no_step(tmp_path):
    with pytest.raises(KeyError), mlp(workdir=tmp_path).training() as run:
        run.train_on(rows(0))
        raise KeyError
    assert saved_steps(tmp_path) == [1]


def test_history_needs_no_workdir():
    trainer = trained(log_every=2)
    assert [(x["step"], x["split"]) for x in trainer.history] == [(n, "train") for n in (2, 4, 6)]
