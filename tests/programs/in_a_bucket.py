"""Runs whose workdir is in a bucket. test_isolated.py runs these, with no network around."""

import asyncio
import itertools
import json
import socket
import time
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
from emulator import BUCKET, Emulator
from etils import epath
from small import Small, get_config
from support import (
    PROGRAM,
    assert_close,
    mlp,
    plain_mlp,
    regression,
    run,
    train_command,
    trained,
    wait_until,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import meshfit
from meshfit.cli.main import main
from meshfit.errors import InUseError
from meshfit.store import absolute, objects
from meshfit.store.bucket import Bucket
from meshfit.store.lease import Lease

assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en"))] == []
SERVER = Emulator()


@pytest.fixture
def workdir(request):
    yield absolute(f"{BUCKET}/{request.node.name}")
    SERVER.down_until = 0


def names(folder):
    return sorted(objects.listing(folder))


def small(workdir, **changes):
    config = get_config()
    config.update(workdir=str(workdir), strategy={"devices": (0, 1)}, **changes)
    return Small(config)


def cli(*words):
    with pytest.raises(SystemExit) as exit:
        main([str(word) for word in words])
    assert exit.value.code == 0


class At(meshfit.Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, run):
        if run.step == self.step:
            self.action()


def test_a_run_from_its_first_step_to_its_export(workdir, tmp_path):
    options = {"log_every": 1, "checkpoint": {"every": 2, "keep": 2}, "writers": ("tensorboard",)}
    small(workdir, profile={"start": 1, "steps": 1}, **options).fit()
    assert names(workdir / "checkpoints") == ["4", "6"]
    assert any(workdir.glob("tensorboard/plugins/profile/*/*.xplane.pb"))

    (workdir / "checkpoints/6/meshfit/metadata").write_text("{}")
    (workdir / "checkpoints/7/state/_METADATA").write_text("of a save that was killed")
    with pytest.warns(UserWarning, match="Checkpoint 6 is damaged"):
        (trainer := small(workdir, steps=8, **options)).fit()
    assert names(workdir / "checkpoints") == ["6", "8", "damaged-6"]
    assert [line["step"] for line in trainer.history] == list(range(1, 9))
    assert names(workdir / ".leases") == names(workdir / ".parts") == []

    expected = plain_mlp(8)
    assert_close(Small.load(str(workdir)).state.params, expected)
    assert_close(mlp(init_from=str(workdir)).state.params, expected)
    assert meshfit.load_config(str(workdir)).workdir == str(workdir)
    where = ["--config", PROGRAM, f"--config.workdir={workdir}"]
    cli("export", *where, "--out", out := workdir / "model.safetensors")
    assert_close(np.asarray(meshfit.read_weights(out)["up/bias"]), expected["up"]["bias"])
    cli("predict", *where, "--split", "train", "--out", workdir / "x.parquet")
    with (workdir / "x.parquet").open("rb") as file:
        assert_close(np.array(pq.read_table(file)["output"].to_pylist()), regression()["x"])
    cli("report", workdir, "--out", tmp_path / "report.html")
    assert "<svg" in (tmp_path / "report.html").read_text()

    for file in workdir.glob("tensorboard/events*"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("train/loss")
    assert [event.step for event in events] == list(range(1, 9))

    times = {}
    for when, name, _ in SERVER.storage.writes:
        if "/checkpoints/" not in name:
            times.setdefault(name, []).append(when)
    assert min(b - a for each in times.values() for a, b in itertools.pairwise(each)) >= 1


def test_a_step_that_another_process_wrote_is_seen_and_kept(workdir):
    small(workdir, steps=2).fit()
    assert Small.load(str(workdir)).step == 2
    run(train_command(workdir, 2, 1, steps=4, strategy__name="fsdp", checkpoint__every=1))
    (trainer := small(workdir, steps=5)).fit()
    assert names(workdir / "checkpoints") == ["3", "4", "5"]
    assert_close(trainer.state.params, plain_mlp(5))


def test_frozen_weights_are_stored_once_and_again_after_damage(workdir, small_frozen):
    options = {"freeze": ("up",), "checkpoint": {"every": 1, "keep": 1}}
    small(workdir, steps=2, **options).fit()
    step, copy = names(workdir / "checkpoints")
    assert step == "2" and copy.startswith("frozen-")
    (workdir / "checkpoints" / copy / "state/manifest.ocdbt").write_text("damaged")
    with pytest.warns(UserWarning, match="damaged"):
        small(workdir, steps=3, **options).fit()
    assert names(workdir / "checkpoints") == ["3", f"damaged-{copy}", f"{copy}-2"]
    expected = trained(devices=2, steps=3, freeze=("up",)).state.params
    assert_close(Small.load(str(workdir)).state.params, expected)
    assert_close(mlp(init_from=str(workdir)).state.params, expected)


def test_a_bucket_that_cannot_join_objects_is_refused_at_the_start(workdir, monkeypatch):
    def zonal(*_):
        raise NotImplementedError("compose is not supported in zonal buckets")

    monkeypatch.setattr(objects.connect(workdir), "merge", zonal)
    with pytest.raises(meshfit.UsageError, match="Zonal buckets cannot: use a regional one"):
        small(workdir).fit()
    assert objects.request("find", workdir) == []


def test_a_line_costs_the_same_in_a_long_log(workdir, monkeypatch):
    old = b'{"step": 0}\n' * 100_000
    (path := workdir / "metrics.jsonl").write_bytes(old)
    sent, pipe = [], (client := objects.connect(path)).pipe_file
    monkeypatch.setattr(client, "pipe_file", lambda to, x: sent.append(len(x)) or pipe(to, x))
    log = meshfit.store.store_of(path).open_log(path, is_text=True)
    log.write(line := b'{"step": 1}\n')
    log.close()
    assert sent == [len(line)] and path.read_bytes() == old + line


def test_a_lease_keeps_others_out_until_it_is_no_longer_renewed(workdir, monkeypatch):
    monkeypatch.setenv("MESHFIT_LEASE_SECONDS", "3")
    first = Lease(Bucket(), workdir, "")
    with pytest.raises(meshfit.UsageError, match="is in use by process"):
        trained(workdir=str(workdir))
    first.require()
    first.release()

    monkeypatch.setattr(Lease, "_keep", lambda self: None)  # As a run that hangs, or was killed.
    frozen, second = Lease(Bucket(), workdir, ""), Lease(Bucket(), workdir, "")
    with pytest.raises(meshfit.RunError, match="lost its lease"):
        frozen.require()
    second.require()


def test_a_restart_does_not_wait_for_its_own_earlier_lease(workdir, monkeypatch):
    monkeypatch.setenv("MESHFIT_LEASE_SECONDS", "6")
    Lease(Bucket(), workdir, "launcher.0")
    latest = Lease(Bucket(), workdir, "launcher.1")
    with pytest.raises(InUseError):
        Lease(Bucket(), workdir, "another.0")
    latest.release()


def test_a_renewal_under_way_does_not_bring_back_a_removed_lease(workdir, monkeypatch):
    monkeypatch.setenv("MESHFIT_LEASE_SECONDS", "1")
    monkeypatch.setattr(Lease, "_keep", lambda self: None)
    lease, write = Lease(Bucket(), workdir, ""), objects.write

    def remove_then_write(path, content):
        for each in (workdir / ".leases").iterdir():
            each.unlink()
        write(path, content)

    monkeypatch.setattr(objects, "write", remove_then_write)
    time.sleep(0.6)
    with pytest.raises(meshfit.RunError, match="lost its lease"):
        lease.require()


def test_a_run_that_has_lost_its_lease_changes_nothing_more(workdir, monkeypatch):
    monkeypatch.setenv("MESHFIT_LEASE_SECONDS", "3")

    def take_over():
        wait_until((workdir / "checkpoints/2/commit_success.txt").exists)
        for lease in (workdir / ".leases").iterdir():
            lease.unlink()
        time.sleep(2)
        SERVER.storage.writes.clear()

    trainer = small(workdir, log_every=1, checkpoint={"every": 2, "keep": 1})
    with pytest.raises(meshfit.RunError, match="lost its lease"):
        trainer.fit([At(3, take_over)])
    assert names(workdir / "checkpoints") == ["2"]
    assert [name for _, name, _ in SERVER.storage.writes if "/.leases/" not in name] == []


def down_for(seconds):
    return lambda: setattr(SERVER, "down_until", time.monotonic() + seconds)


def test_a_short_outage_costs_nothing(workdir):
    trainer = small(workdir, log_every=1, checkpoint={"every": 2, "keep": 1})
    trainer.fit([At(4, down_for(2))])
    assert_close(Small.load(str(workdir)).state.params, plain_mlp(6))
    assert names(workdir / "checkpoints") == ["6"] and len(trainer.history) == 6


def test_a_long_outage_ends_with_its_cause_and_sound_checkpoints(workdir, monkeypatch):
    monkeypatch.setenv("MESHFIT_LEASE_SECONDS", "3")
    small(workdir, steps=2, log_every=1).fit()
    trainer = small(workdir, log_every=1)
    with monkeypatch.context() as patch:
        patch.setattr("gcsfs.retry.asyncio", SimpleNamespace(sleep=lambda _: asyncio.sleep(0)))
        with pytest.raises(meshfit.RunError, match="could not be reached.*Unavailable"):
            trainer.fit([At(4, down_for(600))])
        with pytest.raises(meshfit.RunError, match="could not be reached"):
            small(workdir).step  # noqa: B018
    SERVER.down_until = 0
    (trainer := small(workdir, log_every=1)).fit()
    assert_close(trainer.state.params, plain_mlp(6))
    lines = epath.Path(workdir, "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == list(range(1, 7))
