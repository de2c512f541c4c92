"""What meshfit knows of Orbax's files, which Orbax does not document."""

import json
import os

import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath
from support import trained

from meshfit.checkpoints import record, steps
from meshfit.store.bucket import ORBAX_COMMITTED, ORBAX_METADATA, orbax_has_committed


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("run")
    return trained("fsdp", 2, workdir=workdir, steps=1), epath.Path(workdir, "checkpoints/1")


def test_a_step_holds_the_files_that_pruning_takes_for_its_own(saved):
    _, step = saved
    assert set(os.listdir(step)) == {record.STATE, record.RECORD, ORBAX_METADATA, ORBAX_COMMITTED}
    assert record.read_record(step).step == 1


def test_an_array_can_be_read_without_orbax(saved):
    trainer, step = saved
    stored = record.read_slice(step, "params/up/kernel", np.s_[2:5])
    np.testing.assert_array_equal(stored, trainer.state.params["up"]["kernel"][2:5])


def test_a_save_in_progress_is_told_from_a_finished_one(tmp_path):
    seen = {}

    class Looking(ocp.JsonCheckpointHandler):
        def finalize(self, directory):
            seen[directory.name] = (directory / ORBAX_METADATA).read_bytes()

    ocp.Checkpointer(Looking()).save(tmp_path / "7", {"a": 1})
    ((name, metadata),) = seen.items()
    assert steps.is_leftover(name) and not steps.is_leftover("7")
    assert json.loads(metadata) and not orbax_has_committed(metadata)
    assert orbax_has_committed((tmp_path / "7" / ORBAX_METADATA).read_bytes())
