"""Runs that hang, or are slow to get to their SIGTERM."""

import os
import signal
import sys
import threading

import numpy as np
import pytest
from support import (
    PROGRAM,
    assert_close,
    logged,
    mlp,
    plain_mlp,
    regression,
    run,
    saved_steps,
    stored_state,
    trained,
)

import meshfit
from meshfit.loop import watchdog

DATA = regression()


class Rows:
    """Calls `action` when it is asked for row `at`."""

    def __init__(self, at, action, count=96):
        self.at, self.action, self.count, self.reads = at, action, count, 0

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.reads += 1
        if index == self.at:
            self.action()
        return {name: x[index % 96] for name, x in DATA.items()}


@pytest.fixture
def unblocked():
    yield (event := threading.Event())
    event.set()


def sigterm():
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.slow
def test_a_stall_ends_the_run_with_a_save(tmp_path, unblocked):
    source = Rows(40, unblocked.wait)
    with pytest.raises(meshfit.RunError, match=r"host 0 \(.*\) has been waiting for data for"):
        trained(data=source, workdir=tmp_path, stall_seconds=2, steps_per_call=1)
    assert saved_steps(tmp_path) == [2]
    assert_close(trained(workdir=tmp_path).state.params, plain_mlp(6))


@pytest.mark.filterwarnings("always:The run has stalled")  # The source waits for it.
def test_without_stall_seconds_it_is_a_warning(monkeypatch, unblocked):
    monkeypatch.setattr(watchdog, "_WARNING_SECONDS", 0.5)
    said = []
    monkeypatch.setattr("warnings.showwarning", lambda x, *_: (said.append(x), unblocked.set()))
    assert trained(data=Rows(40, unblocked.wait), steps_per_call=1).step == 6
    assert "To end such a run, set stall_seconds" in str(said[0])


@pytest.mark.slow
def test_sigterm_ends_a_run_whose_source_is_blocked(tmp_path, monkeypatch, unblocked):
    monkeypatch.setattr(watchdog, "_PATIENCE_SECONDS", 0.5)

    class SignalSoon(meshfit.Callback):
        every = 2

        def on_step(self, run):
            threading.Timer(0.5, sigterm).start()

    trainer = mlp(data=Rows(40, unblocked.wait), workdir=tmp_path, steps_per_call=1)
    with pytest.raises(meshfit.Preempted, match="^75$"):
        trainer.fit([SignalSoon()])
    assert saved_steps(tmp_path) == [2]


def test_sigterm_with_nowhere_to_save_does_not_ask_to_be_run_again():
    with pytest.raises(meshfit.Preempted, match="^143$"):
        trained(devices=1, data=Rows(40, sigterm), steps=10**6, steps_per_call=1)


SLOW_STEPS = """
import itertools, os, signal, sys, time
import jax, small
from meshfit.engine import stepper
from meshfit.loop import watchdog

# Far shorter than a step, as they are for a large model.
watchdog._PATIENCE_SECONDS, watchdog._LAST_SECONDS, stepper.SLOW_SECONDS = 0.3, 1.5, 0.1
calls = itertools.count(1)

def nap(x):
    if next(calls) == 3:
        os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(3)
    return x

class Slow(small.Small):
    def loss(self, model, batch, ctx):
        x = jax.pure_callback(nap, jax.ShapeDtypeStruct(batch["x"].shape, "f"), batch["x"])
        return super().loss(model, {**batch, "x": x}, ctx)

config = small.get_config()
config.update(workdir=sys.argv[1], steps=100, steps_per_call=1, strategy={"devices": (0,)})
Slow(config).fit()
"""


@pytest.mark.slow
def test_sigterm_in_a_slow_step_waits_for_that_step_alone_and_saves(tmp_path, quick_code):
    run([sys.executable, "-c", SLOW_STEPS, tmp_path], status=75, cwd=PROGRAM.parent)
    assert saved_steps(tmp_path) == [3]
    assert_close(stored_state(tmp_path)["params"], plain_mlp(3))


@pytest.mark.slow
def test_a_stall_in_a_loop_of_ones_own_ends_the_run_with_a_save(tmp_path, unblocked):
    trainer = mlp(devices=1, workdir=tmp_path, stall_seconds=3)
    stalled = pytest.raises(meshfit.RunError, match="waiting for the next call of train_on")
    with stalled, trainer.training() as own:
        own.train_on({name: x[:16] for name, x in DATA.items()})
        unblocked.wait(120)
    assert saved_steps(tmp_path) == [1]
    assert_close(stored_state(tmp_path)["params"], plain_mlp(1))


def test_sigterm_does_not_wait_for_an_evaluation_which_is_made_on_the_resume(tmp_path):
    options = {"workdir": tmp_path, "eval_every": 2, "steps": 4}
    long = Rows(50, sigterm, count=10**6)
    with pytest.raises(meshfit.Preempted):
        trained(data={"train": DATA, "test": long}, **options)
    assert long.reads < 10**4 and saved_steps(tmp_path) == [2]
    with pytest.warns(UserWarning, match="'test' was 1,000,000 examples"):
        trained(data={"train": DATA, "test": DATA}, **options)
    first, last = logged(tmp_path, "test")
    params = plain_mlp(2)
    hidden = np.tanh(DATA["x"] @ params["up"]["kernel"] + params["up"]["bias"])
    error = hidden @ params["down"]["kernel"] + params["down"]["bias"] - DATA["y"]
    assert (first["step"], last["step"]) == (2, 4)
    assert first["loss"] == pytest.approx((error**2).mean(), 1e-5)
