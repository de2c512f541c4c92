"""What is read from a step is the model that was trained at that step."""

import json
import shutil

import numpy as np
import optax
import pytest
import safetensors.numpy
from scaled import Scaled, fitted, forward, predictions, rows, scaled, words
from support import assert_close, configure, contents, fit, make, product, w, zero_weight

import meshfit
from meshfit import UsageError
from meshfit.checkpoints import record

TUNING = {"model__scale": 3.0, "lora__rank": 2, "lora__alpha": 8, "optimizer__learning_rate": 1e-3}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A run whose config file knows nothing of `TUNING`, and what it predicts."""
    trainer = fitted(workdir := tmp_path_factory.mktemp("tuned"), **TUNING)
    expected = forward(trainer.state.params, scale=3, lora_scale=8 / 2)
    assert np.abs(expected - forward(trainer.state.params, scale=3)).max() > 0.01
    return workdir, expected


def test_commands_take_the_model_from_the_checkpoint_and_say_so(tuned, cli, tmp_path):
    workdir, expected = tuned
    said = cli(*words("predict", workdir, "--split=train", "--out", out := tmp_path / "p.parquet"))
    assert_close(predictions(out), expected)
    assert "Taken from the run" in said and "lora.alpha=8.0, lora.rank=2, model.scale=3" in said
    for flags, factor in [((), 1), (["--config.model.scale=6"], 2)]:
        (line,) = (x for x in cli(*words("evaluate", workdir, *flags)).splitlines() if x[0] == "{")
        loss = ((factor * expected - rows()["y"]) ** 2).mean()
        assert json.loads(line)["loss"] == pytest.approx(loss, 1e-5)
    cli(*words("export", workdir, "--out", out := tmp_path / "w.safetensors"))
    assert "head/lora_b" in safetensors.numpy.load_file(out)


def test_another_alpha_is_refused_however_the_adapters_are_read(tuned, cli, tmp_path):
    workdir, expected = tuned
    before, other = contents(workdir), TUNING | {"lora__alpha": 2}
    Scaled.load(workdir).export(exported := tmp_path / "w.safetensors")
    for trainer in (
        scaled(workdir, **other),
        scaled(None, resume_from=str(workdir), **other),
        scaled(None, init_from=str(workdir), **other),
        scaled(None, init_from=str(exported), **other),
    ):
        with pytest.raises(UsageError, match="trained with lora.alpha=8"):
            trainer.predict("train")
    assert "lora.alpha=8" in cli(*words("evaluate", workdir, "--config.lora.alpha=2"), status=2)
    with pytest.raises(UsageError, match="adapters that this model lacks"):
        scaled(None, init_from=str(workdir)).predict("train")
    assert_close(scaled(None, init_from=str(workdir), **TUNING).predict("train"), expected)
    assert contents(workdir) == before


def test_from_python_a_config_that_differs_is_reported_once(tuned, capsys):
    trainer = scaled(tuned[0], **TUNING | {"model__scale": 6.0})
    for _ in range(2):
        assert_close(trainer.predict("train"), 2 * tuned[1])
    assert "".join(capsys.readouterr()).count("model.scale: 3.0 -> 6.0") == 1


def test_each_step_loads_with_its_own_config_even_as_the_fallback_of_a_damaged_one(tmp_path):
    first = forward(fitted(tmp_path).state.params)
    second = forward(fitted(tmp_path, steps=3, model__scale=2.0).state.params, scale=2)
    assert_close(meshfit.Trainer.load(tmp_path, 2).predict("train"), first)
    assert_close(Scaled.load(tmp_path).predict("train"), second)
    shutil.rmtree(tmp_path / "checkpoints/3/state")
    with pytest.warns(UserWarning, match="Using step 2"):
        assert_close(Scaled.load(tmp_path).predict("train"), first)


def test_moments_of_another_meaning_are_not_trained_on(tmp_path):
    fitted(tmp_path, optimizer__name="adam")
    with pytest.raises(UsageError, match="'adamax' would misread the moments that 'adam' left"):
        fitted(tmp_path, optimizer__name="adamax", steps=3)


def test_init_from_a_schedule_free_run_gives_the_average_that_evaluation_sees(tmp_path):
    parts = zero_weight, {"x": np.ones(8, "f")}, product
    optimizer = {"make_optimizer": lambda: optax.contrib.schedule_free_sgd(1.0, b1=0.5)}
    fit(configure(devices=1, steps=4, batch_size=8, workdir=tmp_path), *parts, **optimizer)
    started = make(configure(devices=1, init_from=str(tmp_path)), *parts)
    assert w(started) == pytest.approx(-np.mean([1, 2, 3, 4]))  # Every gradient is 1.


def test_init_from_a_run_that_prunes_the_step_being_read_takes_its_newest(tmp_path, monkeypatch):
    newest = fitted(tmp_path, checkpoint__every=1).state.params
    root, read = tmp_path / "checkpoints", record.read_slice
    (root / "2").rename(tmp_path / "2")

    def save_and_prune(folder, name, *index):
        if name == "params/head/kernel" and (tmp_path / "2").exists():
            (tmp_path / "2").rename(root / "2")
            shutil.rmtree(root / "1")
        return read(folder, name, *index)

    monkeypatch.setattr(record, "read_slice", save_and_prune)
    assert_close(scaled(None, init_from=str(tmp_path)).state.params, newest, 0)
