"""What joining a job takes for granted of JAX, which JAX does not document."""

import re
import sys
from pathlib import Path

import jax
import pytest
from support import run

UNDER_MPI = """
import sys, jax
from meshfit.cluster import joining

ids = joining.local_device_ids() if sys.argv[1] == "meshfit" else None
address = "127.0.0.1:5000"
jax.distributed.initialize(
    address, local_device_ids=ids, cluster_detection_method="ompi", coordinator_bind_address=address
)
print(jax.config.values["jax_cuda_visible_devices"])
"""


def jax_source(name):
    """For behaviour that only a TPU could show."""
    return "".join(file.read_text("utf-8") for file in Path(jax.__file__).parent.rglob(name))


@pytest.mark.slow
@pytest.mark.parametrize(("caller", "visible"), [("meshfit", "all"), ("jax", "0")])
def test_an_empty_list_of_devices_leaves_every_gpu_visible(caller, visible):
    emulator = pytest.importorskip("emulator")
    if not emulator.can_isolate():
        pytest.skip("needs user namespaces, unshare and ip")
    env = {f"OMPI_COMM_WORLD_{n}": x for n, x in dict(SIZE="1", RANK="0", LOCAL_RANK="0").items()}
    words = emulator.isolated([sys.executable, "-c", UNDER_MPI, caller])
    assert run(words, env=env).stdout.split() == [visible]


def test_the_settings_that_joining_changes_exist():
    assert {"jax_enable_preemption_service", "jax_cuda_visible_devices"} <= jax.config.values.keys()


def test_jax_marks_a_tpu_vm_in_the_environment():
    assert re.search(r"environ\.setdefault\(.TPU_ML_PLATFORM.,", jax_source("cloud_tpu_init.py"))
