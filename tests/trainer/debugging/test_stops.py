"""What a run says when a NaN stops it, and `meshfit debug` on its workdir."""

import collections
import re
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Weight, command, configure, contents, logged, make, run

import meshfit
from meshfit.debugging.replay import Replay
from meshfit.loop import bad_batch

PROGRAM = """
import jax.numpy as jnp
import numpy as np
from flax import nnx

import meshfit


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear, self.dropout = nnx.Linear(4, 4, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
        self.weight = nnx.Variable(jnp.zeros(()))

    def __call__(self, x, bad):
        x = x + self.dropout(jnp.tanh(self.linear(x)))
        return x + jnp.log(1 + x**2 - bad[:, None] * self.weight[...])  # Here.


class Mine(meshfit.Trainer):
    def make_model(self, rngs):
        model = nnx.Sequential(meshfit.layers.Stack(Block, 3, rngs=rngs))
        model.layers[0].weight[...] = jnp.array([0, 1e9, 0.0])
        return model

    def make_data(self):
        x = np.random.default_rng(0).normal(size=(128, 4)).astype(np.float32)
        return {"train": {"x": x, "bad": np.float32(np.arange(128) == self.config.data.bad)}}

    def loss(self, model, batch, ctx):
        return (model.layers[0](batch["x"], batch["bad"]) - 1) ** 2

    def make_callbacks(self):
        return [Halving()]


class Halving(meshfit.Callback):
    every = 2

    def on_step(self, run):
        run.learning_rate_scale /= 2


def get_config():
    config = meshfit.default_config()
    config.update(trainer=Mine, steps=12, batch_size=4, shuffle=False, log_every=1, writers=())
    config.data.bad, config.checkpoint.every, config.strategy.devices = 81, 4, (0, 1)
    config.optimizer.update(learning_rate=0.05, schedule="cosine")
    return config
"""
LINE = next(i for i, x in enumerate(PROGRAM.splitlines(), 1) if x.endswith("# Here."))


@pytest.fixture
def program(tmp_path):
    (tmp_path / "mine.py").write_text(PROGRAM)
    return tmp_path / "mine.py"


def test_a_stop_leads_with_the_result_and_gives_a_command_that_repeats_it(program, tmp_path, cli):
    workdir = tmp_path / "a run"
    flags = f"--config.workdir={workdir}", "--config.batch_size=16", "--config.log_every=100"
    message = cli("train", "--config", program, *flags, status=1).partition("meshfit: error: ")[2]
    result = (
        f"Step 6: log gave NaN in layers/0/1, at {program}:{LINE}, for the example at index 81 of "
        "'train'."
    )
    assert message.startswith(result) and "learning_rate" not in message
    assert message.endswith(f"meshfit debug --config '{workdir}/config.json'\n")
    before = contents(workdir)
    assert result in cli("debug", "--config", workdir / "config.json")
    assert contents(workdir) == before


@pytest.mark.slow
def test_an_earlier_step_is_replayed_as_it_was_trained(program, tmp_path, cli):
    given = "--config", program, f"--config.workdir={tmp_path / 'run'}"
    cli("train", *given, "--config.batch_size=6")
    before, lines = contents(tmp_path / "run"), logged(tmp_path / "run")
    for step, start in ((3, 0), (8, 4)):
        printed = cli("debug", *given, "--step", step)
        assert f"from step {start}." in printed and "This is not the run" not in printed
        loss = float(re.search(r"The loss is (\S+)\.\n", printed)[1])
        assert loss == pytest.approx(lines[step - 1]["loss"], 1e-5)
    assert contents(tmp_path / "run") == before
    printed = cli("debug", *given, "--step", 8, "--eager", "--config.batch_size=4")
    assert "This is not the run in the log: at step 5" in printed
    assert "beyond the run's 12 steps" in cli("debug", *given, "--step", 99, status=2)
    changes = "--config.batch_size=2", "--config.steps=16", "--config.checkpoint.keep=1"
    cli("train", *given, *changes)
    assert "batch_size changed at step 12" in cli("debug", *given, "--step", 14, status=2)


def test_phases_are_compared_with_the_log_and_a_changed_rate_is_named(program, tmp_path, cli):
    phases = (
        "    def make_phases(self):\n        return {'a': meshfit.Phase(self.error, 'layers')}\n"
    )
    program.write_text(PROGRAM.replace("    def loss(", f"{phases}\n    def error("))
    given = "--config", program, f"--config.workdir={tmp_path / 'run'}", "--config.log_every=7"
    cli("train", *given, "--config.steps=8", "--config.checkpoint.every=8")
    assert "at step 7, a_loss is" in cli("debug", *given, "--step", 8, "--eager")
    assert "learning_rate_scale=0.125 from step 1" in cli("debug", *given, "--step", 3, "--eager")


def rooted(config, data=None):
    def loss(model, batch, ctx):
        return jnp.sqrt(model.w + (batch["x"] if isinstance(batch, dict) else batch.x[0]))

    return make(
        config,
        lambda _: Weight(1.0),
        {"x": np.float32([1, 1, 1, -9])} if data is None else data,
        loss,
    )


def test_a_loop_of_ones_own_keeps_its_bad_batch(tmp_path):
    config = configure("pmap", 2, batch_size=4, steps=9, workdir=str(tmp_path))
    config.optimizer.learning_rate = 0.01
    Batch, buffer = collections.namedtuple("Batch", "x"), np.ones(4, np.float32)
    words = r"^Step 3: sqrt gave NaN .* in row 2 of the batch"
    with pytest.raises(meshfit.RunError, match=words), rooted(config).training() as loop:
        while not loop.finished:
            buffer[2] = -9 if loop.step == 2 else 1  # It is refilled before the stop is seen.
            loop.train_on(Batch((buffer,)))
    found = meshfit.debug(rooted(config))
    assert (found.step, found.operation, found.examples) == (3, "sqrt", [2])


def test_a_stream_is_not_read_again():
    rows = iter({"x": np.float32(-9 if i == 6 else 1)} for i in range(20))
    config = configure("jit", 1, batch_size=4, steps=4, optimizer__learning_rate=0.01)
    with pytest.raises(meshfit.RunError, match=r"^Step 2: sqrt .* at position 6 of 'train'"):
        rooted(config, {"train": meshfit.data.from_stream(lambda: rows)}).fit()


def test_a_replay_that_fails_leaves_the_plain_message(monkeypatch):
    def fail(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    monkeypatch.setattr(Replay, "diagnose", fail)
    words = r"^Step 1: the loss .* Its replay failed .*Out of memory.* print\(meshfit.debug\("
    with pytest.raises(meshfit.RunError, match=words) as stop:
        rooted(configure("jit", 1, batch_size=4), {"x": np.float32([1, np.nan, 1, 1])}).fit()
    assert "These are not finite: 1 (field 'x')" in str(stop.value)


def test_a_replay_that_takes_too_long_is_left_behind(monkeypatch):
    released, compile_now = threading.Event(), jax.stages.Lowered.compile

    def compile_late(lowered, *args, **kwargs):
        if threading.current_thread() is threading.main_thread():
            return compile_now(lowered, *args, **kwargs)
        return released.wait()

    monkeypatch.setattr(jax.stages.Lowered, "compile", compile_late)
    monkeypatch.setattr(bad_batch, "REPLAY_SECONDS", 0)
    with pytest.raises(meshfit.RunError, match=r"^Step 1: the loss .* Its replay took over 0 s"):
        rooted(configure("jit", 1, batch_size=4)).fit()
    released.set()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pmap", "fsdp"])
def test_two_processes_find_it_together(program, tmp_path, quick_code, name):
    flags = [f"--config.workdir={tmp_path / 'run'}", "--config.batch_size=16"]
    flags += [f"--config.strategy.name={name}", "--config.strategy.devices=None"]
    launch = command("launch", "--processes", 2, "--cpu-devices", 1, "--")
    result = (
        f"Step 6: log gave NaN in layers/0/1, at {program}:{LINE}, for the example at index 81 "
    )
    assert result in run([*launch, *command("train", "--config", program, *flags)], 1).stderr
    if name == "pmap":
        assert result in run([*launch, *command("debug", "--config", program, *flags)]).stdout
