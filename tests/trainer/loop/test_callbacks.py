import gzip
import json
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import (
    assert_close,
    assert_same,
    configure,
    logged,
    make,
    mlp,
    plain_mlp,
    regression,
    saved_steps,
    trained,
    zero_weight,
)

import meshfit
from meshfit.callbacks import EarlyStopping


def test_hooks_fall_on_their_own_steps_whatever_the_call_length(strategy, tmp_path):
    seen = []

    class Look(meshfit.Callback):
        every = 7

        def on_step(self, run):
            seen.append((run.step, int(run.trainer.state.step), sorted(run.metrics)))

    data = {"train": regression(), "test": regression(5)}
    options = {"log_every": 5, "eval_every": 14, "checkpoint": {"every": 9, "keep": None}}
    trainer = mlp(strategy, data=data, steps=23, steps_per_call=4, workdir=tmp_path, **options)
    trainer.fit([Look()])
    assert seen == [(7, 7, []), (14, 14, ["test"]), (21, 21, [])]
    assert [x["step"] for x in logged(tmp_path)] == [5, 10, 15, 20, 23]
    assert [x["step"] for x in logged(tmp_path, "test")] == [14, 23]
    assert saved_steps(tmp_path) == [9, 18, 23]
    assert_same(trainer.state, trained(strategy, steps=23, steps_per_call=4).state)
    assert_close(trainer.state.params, plain_mlp(23))


def test_early_stopping_counts_across_a_resume_and_stays_stopped(tmp_path):
    def loss(model, batch, ctx):
        return 0 * model.w * batch + jnp.array([0, 5, 3, 4, 2.95, 9, 1, 1, 1])[ctx.step]

    for steps, expected in [(3, 3), (8, 5), (8, 5)]:
        config = configure(steps=steps, eval_every=1, workdir=tmp_path)
        trainer = make(config, zero_weight, {"train": np.ones(32), "val": np.ones(2)}, loss)
        trainer.fit([EarlyStopping("val/loss", patience=3, min_delta=0.1)])
        assert trainer.step == saved_steps(tmp_path)[-1] == expected
    assert [x["step"] for x in logged(tmp_path, "val")] == [1, 2, 3, 4, 5]


class Signal(meshfit.Callback):
    def __init__(self, number):
        self.number = number

    def next_step(self, run):
        return 4 if run.step < 4 else None

    def on_step(self, run):
        os.kill(os.getpid(), self.number)


def test_an_interrupt_leaves_the_trainer_usable():
    handler, trainer = signal.getsignal(signal.SIGINT), mlp(steps=9)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit([Signal(signal.SIGINT)])
    assert signal.getsignal(signal.SIGINT) is handler
    assert_close(trainer.state.params, plain_mlp(4))
    trainer.fit()
    assert_same(trainer.state, trained(steps=9).state)


def test_after_sigterm_the_log_reads_as_if_unbroken(tmp_path):
    with pytest.raises(meshfit.Preempted) as stopped:
        mlp(workdir=tmp_path / "a").fit([Signal(signal.SIGTERM)])
    assert stopped.value.code == 75 and saved_steps(tmp_path / "a") == [4]
    for name in "ab":
        trained(workdir=tmp_path / name)
    (a,), (b,) = logged(tmp_path / "a"), logged(tmp_path / "b")
    assert (a["loss"], a["grad_norm"]) == pytest.approx((b["loss"], b["grad_norm"]), 1e-12)


def test_trainers_take_turns_or_run_in_threads_without_disturbing_each_other():
    a, b = mlp("fsdp", (0, 1), steps=3), mlp("pmap", (2, 3), steps=2, precision="bfloat16")
    for more in (0, 3):
        threads = [threading.Thread(target=trainer.fit) for trainer in (a, b)]
        a.config.steps += more
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert (a.step, b.step) == (6, 2)
    assert_close(a.state.params, plain_mlp(6))


def test_traces_that_overlap_each_keep_their_own_precision():
    both_tracing, first_is_done = threading.Barrier(2, timeout=120), threading.Event()
    before = nnx.Linear.__call__, jax.lax.with_sharding_constraint.__code__
    during = {}

    def evaluate(precision, devices):
        def loss(model, batch, ctx):
            if precision not in during:
                both_tracing.wait()
                during[precision] = jax.make_jaxpr(model.__call__)(batch)
                both_tracing.wait()
                # One trace ends, and must not undo the patches that the other still needs.
                assert precision == "float32" or first_is_done.wait(120)
            return model(jax.lax.with_sharding_constraint(batch, jax.P("data")))

        def model(rngs):
            return nnx.Linear(1, 1, kernel_init=nnx.initializers.ones, rngs=rngs)

        config = configure("fsdp", devices, precision=precision)
        result = make(config, model, np.full((32, 1), 1.001), loss).evaluate("train")
        first_is_done.set()
        return result["loss"]

    with ThreadPoolExecutor(2) as pool:
        losses = list(pool.map(evaluate, ["float32", "bfloat16"], [(0, 1), (2, 3, 4, 5)]))
    assert losses == pytest.approx([1.001, 1], 1e-6)
    assert "bf16" in str(during["bfloat16"]) and "bf16" not in str(during["float32"])
    assert (nnx.Linear.__call__, jax.lax.with_sharding_constraint.__code__) == before


def test_a_notebook_gets_a_bar_and_a_pipe_gets_lines(capsys, monkeypatch):
    trained(log_every=3)
    piped = capsys.readouterr().out
    assert "\r" not in piped and piped.count("examples/s") == 2
    assert "global batch 16 = 8 devices × 1 microbatch × 2 rows" in piped and "per device" in piped
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    trained(log_every=3)
    assert "| step 6/6, loss " in capsys.readouterr().out.rpartition("\r")[2]


def test_the_profiler_window_marks_steps_and_data(tmp_path):
    trained(workdir=tmp_path, steps=20, steps_per_call=2, profile={"start": 4, "steps": 5})
    (trace,) = tmp_path.glob("tensorboard/plugins/profile/*/perfetto_trace.json.gz")
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    steps = [int(e["args"]["step_num"]) for e in events if "step_num" in e.get("args", {})]
    assert sorted(steps) == [5, 6, 7, 8, 9]
    assert {"load data", "wait for data"} <= {event.get("name") for event in events}
    assert list(trace.parent.glob("*.xplane.pb"))
