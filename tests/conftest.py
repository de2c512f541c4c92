import os
from importlib import metadata
from pathlib import Path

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
# Most of the suite's time is compiling, and many tests compile the same programs.
os.environ.setdefault(
    "JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parent.parent / "build/compiled")
)
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

import pytest

# Most models here are tiny, so making good machine code takes far longer than running it.
QUICK_CODE = "--xla_backend_optimization_level=0"
if metadata.version("jaxlib").startswith("0.10."):  # jaxlib 0.12 aborts on the first flag.
    QUICK_CODE += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    QUICK_CODE += " --xla_llvm_disable_expensive_passes=true"


def pytest_addoption(parser):
    parser.addoption("--optimise", action="store_true", help="compile with XLA's default flags")


def pytest_configure(config):
    if not config.getoption("optimise"):
        os.environ.setdefault("XLA_FLAGS", QUICK_CODE)


@pytest.fixture
def quick_code(monkeypatch):
    """For the processes that a test starts, even under --optimise."""
    monkeypatch.setenv("XLA_FLAGS", QUICK_CODE)


@pytest.fixture(params=["pmap", "jit", "zero1", "fsdp"])
def strategy(request):
    return request.param


@pytest.fixture(params=["cpu", "gpu", "tpu"])
def form(request, monkeypatch):
    """Gives the step that platform's form, here on the CPU."""
    from meshfit.forms import FORMS

    monkeypatch.setitem(FORMS, "cpu", FORMS[request.param])
    return request.param
