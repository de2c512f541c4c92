import shutil
import threading

import jax.numpy as jnp
import numpy as np
import pytest
from support import configure, make, mlp, saved_steps, trained, zero_weight

import meshfit


def test_the_last_few_are_kept_and_other_files_untouched(tmp_path):
    theirs = [
        tmp_path / "notes.txt",
        tmp_path / "checkpoints/1/plot.png",
        tmp_path / "checkpoints/99/x",
    ]
    trained(workdir=tmp_path, steps=2)
    theirs.append(tmp_path / "checkpoints/2/why.txt")
    for file in theirs:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    (tmp_path / "checkpoints/pruning-0").mkdir()
    (tmp_path / "checkpoints/4.orbax-checkpoint-tmp/state").mkdir(parents=True)
    trained(workdir=tmp_path, steps=9, checkpoint={"every": 2, "keep": 2})
    assert sorted(p.name for p in (tmp_path / "checkpoints").iterdir()) == [
        "1",
        "2",
        "8",
        "9",
        "99",
    ]
    assert all(file.read_text() == "mine" for file in theirs)


def test_another_tools_config_is_not_overwritten(tmp_path):
    (tmp_path / "config.json").write_text('{"n_layer": 6}')
    with pytest.raises(meshfit.UsageError, match="config.json that meshfit did not write"):
        trained(workdir=tmp_path)
    assert (tmp_path / "config.json").read_text() == '{"n_layer": 6}'


def scored(strategy, scores, **changes):
    """A trainer whose held-out "score" after step n is scores[n - 1]."""

    def loss(model, batch, ctx):
        return {"loss": model.w * batch, "score": jnp.array(scores)[ctx.step - 1]}

    config = configure(strategy, 2, eval_every=1, **changes)
    return make(config, zero_weight, {"train": np.ones(32), "test": np.ones(3)}, loss)


def test_the_best_survives_a_first_nan_pruning_and_a_resume(strategy, tmp_path):
    scores = [np.nan, 5, 2, 3, 4, 2.5, 7]
    for steps in (4, 7):
        trainer = scored(
            strategy,
            scores,
            steps=steps,
            workdir=tmp_path,
            checkpoint={"best": "min:score", "keep": 1},
        )
        trainer.fit()
    assert saved_steps(tmp_path) == [3, 7]
    assert type(trainer).load(tmp_path, "best").step == 3


@pytest.mark.parametrize(
    ("best", "message"),
    [
        ("score", "'min:score' or 'max:score'"),
        ("max:scor", "Did you mean 'score'"),
        ("max:val/score", "no split .* test, train"),
    ],
)
def test_a_wrong_best_is_refused_before_the_first_step(best, message, tmp_path):
    trainer = scored("jit", [1.0], workdir=tmp_path, checkpoint__best=best)
    with pytest.raises(meshfit.UsageError, match=message):
        trainer.fit()
    assert trainer.step == 0


def test_saving_by_elapsed_time(tmp_path):
    checkpoint = {"every": None, "every_seconds": 1e-9, "keep": None}
    trained(workdir=tmp_path, steps=3, steps_per_call=1, checkpoint=checkpoint)
    assert saved_steps(tmp_path) == [1, 2, 3]


def test_a_second_fit_is_refused_but_reading_is_not(tmp_path):
    trained(workdir=tmp_path, steps=2)
    seen = []

    class Intrude(meshfit.Callback):
        every = 3

        def on_step(self, run):
            with pytest.raises(meshfit.UsageError, match="in use by process"):
                trained(workdir=tmp_path)
            seen.append(mlp(workdir=tmp_path).step)

    mlp(workdir=tmp_path, steps=4).fit([Intrude()])
    assert seen == [2]
    assert trained(workdir=tmp_path).step == 6


def test_fit_leaves_no_threads(tmp_path):
    trained(workdir=tmp_path / "warm")
    before = set(threading.enumerate())
    trained(workdir=tmp_path, writers="tensorboard", loader__workers=2, steps=3)
    trained(workdir=tmp_path).evaluate("train")
    assert set(threading.enumerate()) <= before


def test_the_best_is_shown_can_be_started_from_and_restarts_with_its_metric(tmp_path, capsys):
    scores = [5, 2, 3, 4, 1]
    scored("jit", scores, steps=3, workdir=tmp_path, checkpoint__best="min:score").fit()
    assert "Best so far: test/score 2 at step 2." in capsys.readouterr().out
    assert np.asarray(meshfit.read_weights(tmp_path / "checkpoints/best")["w"]) == -2
    scored("jit", scores, steps=5, workdir=tmp_path, checkpoint__best="max:score").fit()
    out, err = capsys.readouterr()
    assert "checkpoint.best has changed" in err and "test/score 4 at step 4." in out


def test_a_prune_that_is_cut_short_leaves_no_half_step(tmp_path, monkeypatch):
    def die_midway(folder, remove=shutil.rmtree):
        if "pruning" not in str(folder):
            return remove(folder)
        remove(folder / "state")
        raise OSError("killed")

    with monkeypatch.context() as patch, pytest.raises(meshfit.RunError, match="killed"):
        patch.setattr(shutil, "rmtree", die_midway)
        trained(devices=1, workdir=tmp_path, steps=2, checkpoint={"every": 1, "keep": 1})
    assert saved_steps(tmp_path) == [2]
