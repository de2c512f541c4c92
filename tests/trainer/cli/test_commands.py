import json
import os
import sys

import pytest
import safetensors.numpy
from support import PROGRAM, assert_close, command, plain_mlp, run, train_command

from meshfit import Trainer
from meshfit.cli.main import main


@pytest.fixture
def meshfit(capsys, monkeypatch):
    """Runs the command in this process, which saves importing JAX again."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(os, "environ", dict(os.environ))

    def call(*words, status=0):
        with pytest.raises(SystemExit) as exit:
            main(list(map(str, words)))
        out, err = capsys.readouterr()
        assert exit.value.code == status, out + err
        return err if status == 2 else out

    return call


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--config.stepz=3"], "Did you mean 'steps'"),
        (["--config.strategy.name=fsdq"], "Did you mean 'fsdp'"),
        (["--config.strategy.devices=0,9"], "device 9"),
        (["--config.init_from=absent.npz"], "absent.npz do not exist"),
        (["--config.trainer=small:Smal"], "cannot be imported"),
        (["--config.trainer=None"], "set config.trainer"),
        (["--config.steps"], "has no value"),
        (["--config", f"{PROGRAM}:large"], "takes no text"),
        (["--steps=3"], "--config.steps=3"),
        (["--config", PROGRAM.with_name("smal.py")], "small.py'?"),
    ],
)
def test_a_mistake_exits_2_with_one_line(meshfit, words, message):
    (line,) = meshfit("train", "--config", PROGRAM, *words, status=2).splitlines()
    assert line.startswith("meshfit: error: ") and message in line


def test_train_evaluate_export_and_report(meshfit, tmp_path):
    options = ["--config", PROGRAM, "--config.workdir", tmp_path, "--config.strategy.name=fsdp"]
    assert "has no checkpoint" in meshfit("evaluate", *options, status=2)
    meshfit("train", *options, "--config.steps=3")
    assert "Resuming from step 3" in meshfit(
        "train", "--config", tmp_path / "config.json", "--config.steps=6"
    )
    early, late = (
        json.loads(meshfit("evaluate", *options, "--step", step)) for step in (3, "latest")
    )
    assert (early["step"], late["step"], late["examples"]) == (3, 6, 96) and late["loss"] < early[
        "loss"
    ]
    meshfit("export", *options, "--out", tmp_path / "model.safetensors")
    expected = {f"{a}/{b}": x for a, layer in plain_mlp(6).items() for b, x in layer.items()}
    assert_close(safetensors.numpy.load_file(tmp_path / "model.safetensors"), expected)
    assert ".safetensors" in meshfit("export", *options, "--out", tmp_path / "m.npz", status=2)
    assert Trainer.load(tmp_path, 3).evaluate("train")["loss"] == pytest.approx(early["loss"])
    assert f"Did you mean {tmp_path}?" in meshfit(
        "report", tmp_path / "checkpoints/6", "--out", "x.html", status=2
    )
    meshfit("report", tmp_path, "--out", tmp_path / "report.html")
    assert "train/loss" in (tmp_path / "report.html").read_text()


def test_verify_exits_1_on_a_disagreement(meshfit):
    options = ["--config", PROGRAM, "--config.strategy.devices=0,1,2,3"]
    assert "agree" in meshfit("verify", *options)
    assert "DISAGREE" in meshfit(
        "verify", *options, "--config.strategy.name=plugins:NoSum", status=1
    )


def test_plan_prints_json(meshfit):
    rows = json.loads(meshfit("plan", "--config", PROGRAM, "--memory", "16GB", "--json"))
    assert {row["strategy"] for row in rows} == {"jit", "pmap", "zero1", "fsdp"}
    assert all(
        row["fits"] and row["peak_bytes"] > row["state_bytes"] and row["microbatches"]
        for row in rows
    )


@pytest.mark.slow
def test_a_real_process_prints_no_library_noise(tmp_path):
    # JAX warns if it reads a cached program that another test is still writing.
    alone = {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    for steps in (2, 4):
        result = run(train_command(tmp_path, steps=steps, writers="tensorboard"), env=alone)
        assert result.stderr == "" and len(result.stdout.splitlines()) <= 10
    assert "meshfit" in run(command("--help")).stdout


@pytest.mark.parametrize("name", ["pmap", "fsdp"])
@pytest.mark.slow
@pytest.mark.newer_jax
def test_five_thousand_steps_on_eight_devices(meshfit, name):
    options = ["--config.steps=5000", "--config.log_every=5000", "--config.steps_per_call=1"]
    assert "Finished at step 5000" in meshfit(
        "train", "--config", PROGRAM, f"--config.strategy.name={name}", *options
    )
