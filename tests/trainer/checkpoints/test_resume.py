import json
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from small import Small
from support import (
    MLP,
    PROGRAM,
    ROOT,
    assert_close,
    assert_same,
    logged,
    mlp,
    plain_mlp,
    regression,
    saved_steps,
    stored_state,
    trained,
)

import meshfit


def dropping(rngs):
    return MLP(rngs, dropout=0.3)


class StopAt(meshfit.Callback):
    def __init__(self, step):
        self.every = step

    def on_step(self, run):
        run.stop()


@pytest.mark.parametrize("steps_per_call", [None, 1])
def test_twelve_steps_equal_five_then_seven(strategy, steps_per_call, tmp_path):
    options = {
        "model": dropping,
        "steps": 12,
        "shuffle": True,
        "steps_per_call": steps_per_call,
        "optimizer__schedule": "cosine",
        "optimizer__warmup_steps": 3,
        "ema_decay": 0.9,
    }
    mlp(strategy, workdir=tmp_path, **options).fit([StopAt(5)])
    resumed = mlp(strategy, workdir=tmp_path, **options)
    assert resumed.step == 5
    resumed.fit()
    assert_same(resumed.state, trained(strategy, **options).state)


def test_fsdp_on_8_then_pmap_on_2_then_jit_on_3(tmp_path):
    for strategy, devices, steps in [("fsdp", 8, 3), ("pmap", 2, 6), ("jit", 3, 9)]:
        trainer = trained(strategy, devices, steps=steps, workdir=tmp_path)
    assert_close(trainer.state.params, plain_mlp(9))


def test_sharded_layouts_resume_each_other(tmp_path):
    rules = (("up/kernel", (None, "tensor")), ("down/kernel", ("tensor", None)))
    layouts = [("zero1", 1, 1), ("fsdp", 2, 1), ("fsdp", 1, 4), ("fsdp", 2, 2), ("jit", 1, 2)]
    for i, (name, replicas, tensor) in enumerate(layouts, start=1):
        options = {"name": name, "replicas": replicas, "tensor": tensor, "rules": rules}
        trainer = trained(
            strategy__name=name,
            steps=2 * i,
            workdir=tmp_path,
            **{f"strategy__{k}": v for k, v in options.items() if k != "name"},
        )
    assert_close(trainer.state.params, plain_mlp(10))


def test_a_run_compiles_its_step_once_and_transfers_nothing_implicitly(strategy, tmp_path, caplog):
    options = {"model": dropping, "log_every": 3, "checkpoint__every": 4, "workdir": tmp_path}
    data = {"train": regression(), "test": regression(21)}
    jax.config.update("jax_transfer_guard", "disallow")  # On every thread.
    try:
        for steps in (7, 20):  # The second trainer restores.
            caplog.clear()
            with jax.log_compiles():
                trainer = trained(strategy, data=data, steps=steps, eval_every=5, **options)
                trainer.config.steps += 3
                trainer.fit()
            compiled = re.findall(r"Compiling jit\((train_step|evaluate|_fun)\)", caplog.text)
            # pmap gives every function the same name.
            # The short last batch of an evaluation has a shape of its own.
            assert compiled[:2] in (["train_step", "evaluate"], ["_fun", "_fun"])
            assert compiled[2:] == ["evaluate"]
    finally:
        jax.config.update("jax_transfer_guard", "allow")
    assert trainer.step == 23


def test_raising_steps_stretches_a_schedule_as_a_new_process_would(tmp_path):
    def own(config):
        return optax.sgd(optax.linear_schedule(0.1, 0, config.steps))

    a = mlp(steps=4, workdir=tmp_path / "a", methods={"make_optimizer": lambda: own(a.config)})
    a.fit()
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    a.config.steps = 8
    a.fit()
    b = mlp(steps=8, workdir=tmp_path / "b", methods={"make_optimizer": lambda: own(b.config)})
    b.fit()
    assert_same(a.state, b.state)


def test_changing_the_strategy_between_fits_moves_the_state():
    trainer = trained("fsdp", steps=3)
    trainer.config.strategy.update(name="pmap", devices=(4, 5))
    trainer.config.steps = 6
    trainer.fit()
    assert_close(trainer.state.params, plain_mlp(6))


def test_a_resume_prints_what_changed_and_allows_optimizer_settings_to_change(tmp_path, capsys):
    trained(workdir=tmp_path, steps=2)
    trained(workdir=tmp_path, optimizer__clip_norm=1.0, optimizer__weight_decay=0.1)
    out = capsys.readouterr().out
    assert "Resuming from step 2" in out
    assert "optimizer.clip_norm: None -> 1.0" in out and "steps: 2 -> 6" in out


def test_the_log_has_each_step_once_after_a_torn_line(tmp_path):
    trained(workdir=tmp_path / "whole", log_every=1)
    trained(workdir=tmp_path, log_every=1, steps=5, checkpoint__every=3)
    shutil.rmtree(tmp_path / "checkpoints/5")
    log = tmp_path / "metrics.jsonl"
    log.write_text(log.read_text().replace('"step": 2,', '"step": 2.0,'))
    with log.open("a") as file:
        file.write('{"step": 6, "split": "tra')
    trained(workdir=tmp_path, log_every=1)
    got, expected = (
        [(x["step"], x["loss"]) for x in logged(p)] for p in (tmp_path, tmp_path / "whole")
    )
    assert got == expected and len(got) == 6
    assert not any(tmp_path.glob("metrics-edited*"))


def test_lines_that_a_user_added_to_the_log_are_not_lost(tmp_path):
    log = tmp_path / "metrics.jsonl"
    trained(workdir=tmp_path, log_every=1, steps=1)
    for n, note in enumerate(["# lowered the rate here\n", '{"note": "no line end"}'], 1):
        log.write_text(edited := log.read_text() + note)
        with pytest.warns(UserWarning, match=f"metrics-edited-{n}.jsonl"):
            trained(workdir=tmp_path, log_every=1, steps=1 + n)
        assert (tmp_path / f"metrics-edited-{n}.jsonl").read_text() == edited
    assert [line["step"] for line in logged(tmp_path)] == [1, 2, 3]


def test_a_finished_run_is_left_alone(tmp_path, capsys):
    trained(workdir=tmp_path)
    before = (tmp_path / "metrics.jsonl").read_bytes()
    assert trained(workdir=tmp_path, steps=3).step == 6
    assert "Already at step 6" in capsys.readouterr().out
    assert (tmp_path / "metrics.jsonl").read_bytes() == before


@pytest.mark.parametrize("name", ["relative/run", "~/run", "with some spaces", "a*b?c#d%20e|é]"])
def test_awkward_workdirs_work(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    trained(workdir=name, steps=3)
    assert_close(trained(workdir=name).state.params, plain_mlp(6))
    assert saved_steps(Path(name).expanduser()) == [3, 6]
    assert_close(mlp(init_from=name, seed=1).state.params, plain_mlp(6))


def test_a_workdir_with_brackets_is_refused_at_once(tmp_path):
    with pytest.raises(meshfit.UsageError, match="bracket"):
        mlp(workdir=tmp_path / "run[1]")
    assert not list(tmp_path.iterdir())


def test_arrays_with_no_elements_are_no_obstacle(tmp_path):
    class Hollow(MLP):
        def __init__(self, rngs):
            super().__init__(rngs)
            self.nothing = nnx.Param(np.zeros((0, 4), "f"))

    trained("fsdp", model=Hollow, workdir=tmp_path, steps=2)
    assert trained("fsdp", model=Hollow, workdir=tmp_path).state.params["nothing"].shape == (0, 4)


def test_load_is_read_only_and_reads_no_data(tmp_path):
    config = meshfit.load_config(PROGRAM)
    config.update(
        workdir=tmp_path, checkpoint={"every": 2}, strategy={"name": "fsdp", "devices": (1, 2)}
    )
    config.trainer(config).fit()

    class NoData(config.trainer):
        def make_data(self):
            raise AssertionError("load must not read data")

    before = sorted(tmp_path.rglob("*"))
    loaded = NoData.load(tmp_path, step=4)
    assert loaded.step == 4 and len(loaded.model.up.kernel[...].devices()) == 8
    assert_close(loaded.state.params, plain_mlp(4))
    assert loaded.evaluate(regression(5))["examples"] == 5
    with pytest.raises(meshfit.UsageError, match="read-only"):
        loaded.fit()
    with pytest.raises(meshfit.UsageError, match="no step 5.*2, 4, 6"):
        NoData.load(tmp_path, step=5)
    assert sorted(tmp_path.rglob("*")) == before


def test_plain_orbax_reads_a_checkpoint(tmp_path):
    trained("fsdp", workdir=tmp_path)
    assert_close(stored_state(tmp_path)["params"], plain_mlp(6))
    with ocp.CheckpointManager(tmp_path / "checkpoints") as manager:
        restored = manager.restore(manager.latest_step())
    assert restored["meshfit"]["format_version"] == 2 and restored["meshfit"]["position"] == 96
    assert_close(restored["state"]["params"], plain_mlp(6))


def test_the_stored_run_of_format_1_opens_and_goes_on(tmp_path):
    workdir = shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "run")

    config = meshfit.load_config(workdir)
    assert (
        json.loads((workdir / "checkpoints/4/meshfit/metadata").read_text())["format_version"] == 1
    )

    # Its log has a loss of 1.3993 at step 2, and 1.3999 at step 4.
    assert (Small.load(workdir, "best").step, Small.load(workdir).step) == (2, 4)
    config.update(workdir=workdir, steps=10)
    resumed = Small(config)
    resumed.fit()
    config.workdir = tmp_path / "unbroken"
    unbroken = Small(config)
    unbroken.fit()
    assert_close(resumed.state, unbroken.state)
    assert [line["step"] for line in logged(workdir)] == [2, 4, 6, 8, 10]
