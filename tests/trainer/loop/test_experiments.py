"""A workdir is one experiment."""

import shutil

import numpy as np
import pytest
from scaled import fitted, scaled
from support import configure, contents, fit, logged, product, saved_steps, zero_weight

import meshfit
from meshfit import UsageError


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    fitted(workdir := tmp_path_factory.mktemp("finished"))
    return workdir


@pytest.fixture
def finished(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


@pytest.mark.parametrize(
    "change",
    [{"optimizer__learning_rate": 1e-6}, {"data__name": "dogs"}, {"batch_size": 2, "steps": 1}],
)
def test_a_sweep_does_not_report_its_first_result_again(finished, change):
    before, key = contents(finished), next(iter(change)).replace("__", ".")
    with pytest.raises(
        UsageError, match=f"nothing left to train.*{key}: .*new workdir.*raise steps"
    ):
        fitted(finished, **change)
    assert contents(finished) == before


def test_the_layout_and_the_bookkeeping_are_no_other_experiment(finished, capsys):
    layout = {"strategy__name": "fsdp", "strategy__devices": (0, 1), "microbatches": 2}
    fitted(finished, steps=1, log_every=7, checkpoint__keep=9, **layout)
    assert "Already at step 2" in capsys.readouterr().out


def test_another_seed_is_refused_on_a_resume_and_allowed_on_a_fork(finished, tmp_path):
    before = contents(finished)
    with pytest.raises(UsageError, match="seed=0, and seed=1.*resume_from"):
        fitted(finished, seed=1, steps=3)
    for _ in range(2):  # The same command again has nothing to do, and is no mistake.
        assert fitted(tmp_path / "fork", seed=1, steps=3, resume_from=str(finished)).step == 3
    assert contents(finished) == before


def test_the_step_before_a_change_of_data_is_never_pruned(finished):
    for steps in (4, 6):
        fitted(finished, steps=steps, data__name="dogs", checkpoint={"every": 1, "keep": 1})
    assert saved_steps(finished) == [2, 6]
    assert scaled(finished).load(finished, 2).config.data.name == "cats"


def test_a_split_goes_on_from_its_place_into_a_mixture_and_out_of_it(tmp_path, capsys):
    web, zeros = {"x": np.arange(64, dtype="f")}, {"x": np.zeros(10, "f")}

    def mean_of_the_rows_until(steps, source):
        options = {"workdir": tmp_path, "steps": steps, "steps_per_call": 1, "batch_size": 8}
        fit(configure(devices=1, **options), zero_weight, source, loss)
        return logged(tmp_path)[-1]["x"]

    def loss(model, batch, ctx):
        return {"loss": product(model, batch, ctx), "x": batch["x"]}

    def beside(other):
        return meshfit.data.mix({"web": (web, 1), "new": (other, 1)})

    assert mean_of_the_rows_until(2, web) == np.arange(16).mean()
    with pytest.raises(UsageError, match="could be any of the parts new, web.*Call that part"):
        mean_of_the_rows_until(6, beside(web))
    assert mean_of_the_rows_until(6, beside(zeros)) == np.arange(16, 32).mean() / 2
    assert mean_of_the_rows_until(7, web) == np.arange(32, 40).mean()
    mean_of_the_rows_until(8, meshfit.data.mix({"new": (zeros, 1)}))
    assert "No part of the mixture has the 64 examples" in capsys.readouterr().out
