"""`skip_spikes`, and the largest gradient norm of a log line."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import (
    Weight,
    assert_close,
    assert_same,
    command,
    configure,
    logged,
    make,
    mlp,
    plain_mlp,
    regression,
    run,
    stored_state,
    w,
    zero_weight,
)

import meshfit
from meshfit.data.order import shuffled
from meshfit.engine.window import Window
from meshfit.reporting.writers import SPIKES


def sloped(sizes, loss=lambda model, batch, ctx: model.w * batch, **changes):
    """A trainer whose gradient in each step is that step's item of `sizes`."""
    changes = {"devices": 1, "steps": len(sizes), "batch_size": 2, "skip_spikes": 3, **changes}
    return make(configure(**changes), zero_weight, np.repeat(np.float32(sizes), 2), loss)


def skipped(trainer):
    return [line["step"] for line in trainer.history if line["split"] == SPIKES]


def by_the_docs(sizes, factor=3):
    """The steps that the rule skips."""
    seen, steps = [], []
    for step, size in enumerate(sizes, 1):
        is_large = len(seen) >= 5 and size > factor * np.median(seen[-20:])
        if is_large and steps[-10:] != list(range(step - 10, step)):
            steps.append(step)
        seen += [size] * bool(size)
    return steps


def test_a_spike_is_left_out_and_logged_with_its_examples(strategy, tmp_path, capsys):
    data, order = regression(160), shuffled(np.arange(160), 160, 0)
    data["y"][order[100]] = 1e3  # In step 7.
    options = {"microbatches": 2, "shuffle": True, "workdir": tmp_path, "log_every": 10}
    trainer = mlp(strategy, 4, data=data, steps=10, skip_spikes=5, **options)
    trainer.fit()
    sound = np.delete(order, np.arange(96, 112))
    assert_close(trainer.state.params, plain_mlp(9, data={k: x[sound] for k, x in data.items()}))
    spike, line = trainer.history
    assert (spike["step"], spike["examples"]) == (7, order[96:112].tolist())
    assert (line["grad_norm_max"], line["grad_norm_max_step"]) == (spike["grad_norm"], 7)
    assert line["loss"] < 1 and spike["grad_norm"] > 5 * spike["median"]
    said = capsys.readouterr().err
    assert "Step 7 was skipped" in said and ", ".join(map(str, order[96:112])) in said


def test_the_rule_is_that_of_the_docs_and_never_skips_for_ever(form):
    rng = np.random.default_rng(0)
    noisy = np.exp(rng.normal(size=60)) * (rng.random(60) > 0.2)
    early, lasting, runaway = (
        [1, 1, 50, 1, 1, 1],
        [1] * 20 + [99] * 25,
        99 * 4.0 ** np.arange(1, 25),
    )
    sizes = np.float32([*early, *noisy, *lasting, *runaway])
    trainer = sloped(sizes, steps_per_call=8, log_every=7)
    trainer.fit()
    assert (steps := skipped(trainer)) == by_the_docs(sizes)
    assert [step for step in steps if 86 < step <= 111] == list(range(87, 97))
    assert 3 not in steps and {122, 133}.isdisjoint(steps) and 132 in steps
    assert w(trainer) == pytest.approx(-np.delete(sizes, np.array(steps) - 1).sum())
    assert (trainer.state.spikes, trainer.state.skipped) == (len(steps), 0)


def test_a_resume_at_any_step_changes_nothing_and_a_spike_does_not_move_the_schedule(tmp_path):
    sizes = [1, 2, 1, 2, 1, 50, 60, 2, 1, 1]
    options = {"optimizer__warmup_steps": 16, "log_every": 5, "steps_per_call": 1}
    (whole := sloped(sizes, **options)).fit()
    assert w(whole) == pytest.approx(-np.dot([1, 2, 1, 2, 1, 2, 1, 1], np.arange(8) / 16))
    with pytest.raises(ZeroDivisionError):

        class Crash(meshfit.Callback):
            def on_step(self, run):
                1 / (run.step - 7)

        sloped(sizes, workdir=tmp_path, **options).fit([Crash()])
    (resumed := sloped(sizes, workdir=tmp_path, strategy="pmap", devices=2, **options)).fit()
    assert_same(jax.device_get(resumed.state), jax.device_get(whole.state))
    kept = "step", "split", "grad_norm", "grad_norm_max", "grad_norm_max_step", "examples"
    logs = [[[line.get(key) for key in kept] for line in x.history] for x in (resumed, whole)]
    assert logs[0] == logs[1] and logs[0][-1][2:5] == [pytest.approx(4 / 3), 60, 7]


@pytest.mark.parametrize("is_stored", [False, True])
def test_it_may_be_turned_on_and_off_in_a_run(is_stored, tmp_path):
    sizes = [1] * 5 + [9] + [1, 1, 9, 1, 1, 9] + [9, 1]
    options = {"workdir": tmp_path if is_stored else None, "steps_per_call": 1}
    trainer = sloped(sizes, **options)
    for steps, factor in [(6, None), (12, 3), (14, None)]:
        trainer = sloped(sizes, **options) if is_stored else trainer
        trainer.config.update(steps=steps, skip_spikes=factor)
        trainer.fit()
    assert skipped(trainer) == [12] and w(trainer) == 9 - sum(sizes)
    assert trainer.state.sound_steps == 13 and trainer.state.spike_history is None


def test_each_phase_has_its_own_level_and_a_nan_after_a_spike_is_no_fault():
    def phases():
        def second(model, batch, ctx):  # NaN once the first has taken a large step.
            return model.b.w * batch[:, 1] + 0 * jnp.log(model.a.w + 100)

        first = meshfit.Phase(lambda model, batch, ctx: model.a.w * batch[:, 0], "a")
        return {"first": first, "second": meshfit.Phase(second, "b", optax.sgd(1.0), every=2)}

    sizes = np.float32([[1, 100]] * 16)
    sizes[11, 0], sizes[13, 1] = 500, 1000
    config = configure(devices=1, steps=16, batch_size=1, skip_spikes=3, precision="float16")
    members = {
        "make_model": lambda _, rngs: nnx.Dict(a=Weight(), b=Weight()),
        "make_data": lambda _: {"train": sizes},
        "make_phases": lambda _: phases(),
    }
    (trainer := type("Phased", (meshfit.Trainer,), members)(config)).fit()
    *spikes, line = trainer.history
    found = [(x["step"], x["phase"], x["grad_norm"], x["median"]) for x in spikes]
    assert found == [(12, "first", 500, 1), (14, "second", 1000, 100)]
    assert (line["first_grad_norm_max_step"], line["second_grad_norm_max_step"]) == (12, 14)
    assert_same(trainer.state.params, {"a": {"w": -14}, "b": {"w": -600}})
    assert (trainer.state.overflows, trainer.state.loss_scale) == (0, 2**15)


def test_a_nan_still_stops_the_run_and_an_infinity_is_no_spike():
    trainer = sloped([1] * 5 + [9, np.inf, 9])
    with pytest.raises(meshfit.RunError, match="Step 7"):
        trainer.fit()
    assert skipped(trainer) == [6] and (trainer.step, w(trainer)) == (6, -5)


def test_a_stream_and_a_loop_of_ones_own_give_positions_and_a_mixture_its_parts():
    sizes = np.repeat(np.float32([1] * 5 + [9, 1]), 2)
    halves = {"odd": (sizes[1::2], 1), "even": (sizes[::2], 1)}
    config = configure(devices=1, steps=7, batch_size=2, skip_spikes=3, steps_per_call=1)
    streamed, mixed, fed = (
        make(config.copy_and_resolve_references(), zero_weight, data, lambda m, b, c: m.w * b)
        for data in (meshfit.data.from_stream(lambda: iter(sizes)), meshfit.data.mix(halves), sizes)
    )
    streamed.fit()
    mixed.fit()
    with fed.training() as loop:
        for batch in sizes.reshape(-1, 2):
            loop.train_on(batch)
    assert streamed.history[0]["positions"] == fed.history[0]["positions"] == [10, 11]
    assert sorted(mixed.history[0]["examples"]) == ["5 of 'even'", "5 of 'odd'"]


def test_each_line_has_the_largest_norm_and_an_older_window_resumes(tmp_path, monkeypatch):
    options = {"skip_spikes": None, "log_every": 4, "checkpoint__every": 2, "workdir": tmp_path}

    class Crash(meshfit.Callback):
        every = 6

        def on_step(self, run):
            raise InterruptedError

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        get_state = Window.get_state
        patch.setattr(Window, "get_state", lambda self: get_state(self)[:5])
        sloped(sizes := [1, -7, 3, 2, 4, 4, 3, 5], **options).fit([Crash()])
    sloped(sizes, **options).fit()
    found = [
        (x["grad_norm"], x["grad_norm_max"], x["grad_norm_max_step"]) for x in logged(tmp_path)
    ]
    assert found == [(3.25, 7, 2), (4, 5, 8)]


@pytest.mark.parametrize("factor", [1, 0.5, True, "yes"])
def test_a_factor_that_would_skip_ordinary_steps_is_refused(factor):
    with pytest.raises(meshfit.UsageError, match="skip_spikes=.* a number above 1, or None"):
        sloped([1], skip_spikes=factor)


TWO_HOSTS = """
import small

class Spiked(small.Small):
    def make_data(self):
        data = super().make_data()
        data["train"]["y"][110] = 1e3
        return data

def get_config():
    config = small.get_config()
    config.update(trainer=Spiked, steps=10, skip_spikes=5, log_norms=True, data={"count": 160})
    return config
"""


@pytest.mark.slow
def test_two_processes_skip_the_same_step_and_tell_of_it_once(tmp_path, quick_code, request):
    (program := tmp_path / "spiked.py").write_text(TWO_HOSTS)
    flags = f"--config.workdir={(workdir := tmp_path / 'run')}", "--config.strategy.name=fsdp"
    train = command("train", "--config", program, *flags)
    env = {"PYTHONPATH": str(request.config.rootpath / "tests/programs")}
    result = run(command("launch", "--processes", 2, "--cpu-devices", 2, "--", *train), env=env)
    assert (result.stdout + result.stderr).count("Step 7 was skipped") == 1
    spike, line = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    assert spike["examples"] == list(range(96, 112)) and line["update_norm/up/kernel"] > 0
    sound = {k: np.delete(x, spike["examples"], 0) for k, x in regression(160).items()}
    assert_close(stored_state(workdir)["params"], plain_mlp(9, data=sound))
