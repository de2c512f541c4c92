"""Saves and locks where the machine is less obliging than a laptop."""

import errno
import fcntl
import time

import pytest
from scaled import fitted, scaled
from support import assert_close, mlp, saved_steps, stored_state, trained

import meshfit


@pytest.mark.slow
def test_an_offloaded_optimizer_is_saved_as_it_stood_however_slow_the_write(tmp_path, monkeypatch):
    import orbax.checkpoint as ocp

    options = {"steps_per_call": 1, "checkpoint__every": 1, "steps": 2}
    trained(devices=1, workdir=tmp_path / "plain", **options)
    finalize, seen = ocp.CompositeCheckpointHandler.finalize, []

    class Look(meshfit.Callback):
        every = 1

        def on_step(self, run):
            seen.append(saved_steps(tmp_path / "offloaded"))

    def slowly(*arguments):
        time.sleep(0.3)
        finalize(*arguments)

    monkeypatch.setattr(ocp.CompositeCheckpointHandler, "finalize", slowly)
    mlp(devices=1, workdir=tmp_path / "offloaded", offload="optimizer", **options).fit([Look()])
    assert seen == [[], [1]]  # No step was given that memory while it was being written.
    assert_close(*(stored_state(tmp_path / name, 1) for name in ("offloaded", "plain")))


@pytest.mark.slow
def test_a_file_system_with_no_locks_keeps_a_second_run_out_by_a_lease(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    class Intruder(meshfit.Callback):
        def on_end(self, run):
            with pytest.raises(meshfit.UsageError, match="is in use by process"):
                fitted(tmp_path, steps=9)

    monkeypatch.setattr(fcntl, "flock", no_locks)
    monkeypatch.setenv("MESHFIT_LEASE_SECONDS", "6")
    scaled(tmp_path).fit([Intruder()])
    assert list((tmp_path / ".leases").iterdir()) == []
    assert fitted(tmp_path, steps=3).step == 3 and saved_steps(tmp_path) == [2, 3]
