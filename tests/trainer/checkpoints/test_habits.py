"""Run directories that are copied, linked, tidied and forked by their owners."""

import errno
import json
import os
import shutil

import numpy as np
import pytest
from flax import nnx
from support import (
    Weight,
    assert_close,
    configure,
    fit,
    logged,
    make,
    mlp,
    plain_mlp,
    product,
    saved_steps,
    trained,
    w,
    zero_weight,
)

import meshfit
from meshfit.store import absolute, disk

ONES = {"x": np.ones(64, "float32")}


def falling(workdir, data=ONES, model=zero_weight, **changes):
    """Each step takes the batch's mean of x from w."""
    config = configure("jit", 2, workdir=workdir, batch_size=8, **changes)
    return fit(config, model, data, product)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("copy", [shutil.copy2, os.link], ids=["cp", "cp -l"])
def test_training_a_copy_leaves_the_original_alone(copy, tmp_path):
    trainer = falling(tmp_path / "a", steps=2)
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=copy)
    (tmp_path / "a/.lock").unlink()
    before = contents(tmp_path / "a")
    config = meshfit.load_config(tmp_path / "b")
    config.steps = 4
    type(trainer)(config).fit()
    assert saved_steps(tmp_path / "b") == [2, 4] and contents(tmp_path / "a") == before


def test_the_log_outlives_its_checkpoints(tmp_path):
    falling(tmp_path, steps=7)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.warns(UserWarning, match="log up to step 7 but no checkpoint"):
        falling(tmp_path, steps=2)
    assert json.loads((tmp_path / "metrics-dropped.jsonl").read_text())["step"] == 7
    assert [line["step"] for line in logged(tmp_path)] == [2]


def test_every_start_says_what_changed(tmp_path, capsys):
    falling(tmp_path)
    falling(tmp_path, log_every=5)
    assert "log_every: 100 -> 5" in capsys.readouterr().out
    with pytest.warns(UserWarning, match="'train' was 64 examples, and is now 1,100"):
        falling(tmp_path, {"x": np.ones(1100, "float32")}, steps=2)


def test_no_changed_key_prunes_a_step_that_was_meant_to_stay(tmp_path):
    data = {"train": ONES, "test": {"x": -ONES["x"]}}  # So the first step is the best.
    options = {"eval_every": 1, "checkpoint__every": 1, "checkpoint__keep": 1}
    falling(tmp_path, data, steps=2, checkpoint__best="loss", **options)
    falling(tmp_path, data, steps=3, **options)
    assert saved_steps(tmp_path) == [1, 3]
    falling(
        tmp_path, data, steps=5, checkpoint__best="max:loss", **options | {"checkpoint__keep": 3}
    )
    falling(tmp_path, data, steps=7, checkpoint__best="max:loss", **options)
    assert saved_steps(tmp_path) == [1, 3, 4, 7]


def test_a_nan_stop_saves_the_last_good_step_and_names_the_batch(tmp_path):
    x = np.where(np.arange(64) == 43, np.nan, ONES["x"])
    with pytest.raises(meshfit.RunError, match=r"(?s)index 43 of .* 40, 41, .*47 of 'train'"):
        falling(tmp_path, {"x": x}, steps=8)
    assert saved_steps(tmp_path) == [5]
    assert w(falling(tmp_path, steps=8)) == -8


def test_a_linked_step_is_pruned_as_a_link_and_a_dangling_one_is_named(tmp_path):
    falling(tmp_path / "a")
    for name in "bc":
        (tmp_path / name / "checkpoints").mkdir(parents=True)
        (tmp_path / name / "checkpoints/1").symlink_to(tmp_path / "a/checkpoints/1")
    before = contents(tmp_path / "a")
    assert w(falling(tmp_path / "b", steps=3, checkpoint={"every": 1, "keep": 1})) == -3
    assert saved_steps(tmp_path / "b") == [3] and contents(tmp_path / "a") == before
    shutil.rmtree(tmp_path / "a")
    with pytest.raises(meshfit.UsageError, match="is a link to .* which is missing"):
        falling(tmp_path / "c")


def test_names_that_would_collide_when_stored_are_refused(tmp_path):
    def model(rngs):
        net = Weight()
        net.heads = nnx.Dict({"a.b": Weight(), "a": nnx.Dict({"b": Weight()})})
        return net

    with pytest.raises(meshfit.UsageError, match="would have the same name"):
        falling(tmp_path, model=model)
    assert saved_steps(tmp_path) == []


def test_a_fork_goes_on_from_a_step_of_another_run_which_it_only_reads(tmp_path, capsys):
    trained(workdir=tmp_path / "a", checkpoint={"every": 2, "keep": None})
    before = contents(tmp_path / "a")
    fork = {"workdir": tmp_path / "b", "resume_from": str(tmp_path / "a/checkpoints/4")}
    assert_close(trained("fsdp", steps=5, **fork).state.params, plain_mlp(5))
    assert f"Resuming from step 4 of {tmp_path / 'a'}" in capsys.readouterr().out
    assert saved_steps(tmp_path / "b") == [5] and contents(tmp_path / "a") == before
    assert mlp(resume_from=str(tmp_path / "a")).step == 6

    shutil.rmtree(tmp_path / "a")
    assert_close(trained(**fork).state.params, plain_mlp(6))
    with pytest.raises(meshfit.UsageError, match="resume_from=.* has no checkpoint"):
        trained(**fork | {"workdir": tmp_path / "c"})


def test_a_mount_that_cannot_rename_a_folder_is_found_before_the_first_step(tmp_path, monkeypatch):
    def refuse(source, target):
        raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))

    monkeypatch.setattr(os, "rename", refuse)
    with pytest.raises(meshfit.UsageError, match="cannot rename a folder.*gs://"):
        falling(tmp_path)
    assert os.listdir(tmp_path / "checkpoints") == [] and not (tmp_path / "metrics.jsonl").exists()


def test_a_file_that_nfs_remembers_as_missing_is_looked_for_again(tmp_path, monkeypatch):
    scan = os.scandir
    # As on NFS, the file shows only once its folder has been opened again.
    monkeypatch.setattr(os, "scandir", lambda folder: (tmp_path / "new").touch() or scan(folder))
    assert disk.Disk().sees(absolute(tmp_path / "new"))


def test_a_store_that_orbax_cannot_use_is_refused_at_once():
    with pytest.raises(meshfit.UsageError, match="s3://runs/a cannot be used.*gs://"):
        make(configure(workdir="s3://runs/a"), zero_weight, ONES, product).fit()
