import os

# Before JAX is imported, and for every process that a test starts: no cloud host is ever asked.
os.environ.update(
    JAX_PLATFORMS="cpu",
    JAX_NUM_CPU_DEVICES="8",
    TPU_SKIP_MDS_QUERY="1",
    NO_GCE_CHECK="true",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    HF_HUB_DISABLE_TELEMETRY="1",
)

import pytest


@pytest.fixture(params=["pmap", "jit", "zero1", "fsdp"])
def strategy(request):
    return request.param
