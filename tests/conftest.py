import collections
import gc
import gzip
import os
import sys
import warnings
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
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    HF_DATASETS_CACHE=str(Path(__file__).parent.parent / "build/datasets"),
)
# Most of the suite's time is compiling, and many tests compile the same programs.
os.environ.setdefault(
    "JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parent.parent / "build/compiled")
)
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

import pytest

STRATEGIES = ["pmap", "jit", "zero1", "fsdp"]
# Most models here are tiny, so making good machine code takes far longer than running it.
QUICK_CODE = "--xla_backend_optimization_level=0"
if metadata.version("jaxlib").startswith("0.10."):  # jaxlib 0.12 aborts on the first flag.
    QUICK_CODE += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    QUICK_CODE += " --xla_llvm_disable_expensive_passes=true"


def pytest_addoption(parser):
    parser.addoption("--optimise", action="store_true", help="compile with XLA's default flags")
    parser.addoption("--every-arrangement", action="store_true", help="leave out no combination")


def pytest_configure(config):
    if not config.getoption("optimise"):
        os.environ.setdefault("XLA_FLAGS", QUICK_CODE)
    gc.set_threshold(50_000, 20, 20)  # Tracing makes many objects, and few of them are garbage.


def pytest_collection_modifyitems(config, items):
    """A test that takes `strategy` runs each of its cases under pmap, whose code is its own, and
    under one of the other three in turn, fsdp first."""
    gc.freeze()
    if config.getoption("every_arrangement"):
        return
    cases = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("every_strategy"):
            continue
        given = getattr(item, "callspec", None)
        if given and given.params.get("strategy") in STRATEGIES[1:]:
            cases[item.function, given.params["strategy"]].append(item)
    left_out = [
        item
        for (function, strategy), each in cases.items()
        if all((function, other) in cases for other in STRATEGIES[1:])
        for turn, item in enumerate(each)
        if strategy != STRATEGIES[-1 - turn % 3]
    ]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture
def quick_code(monkeypatch):
    """For the processes that a test starts, even under --optimise."""
    monkeypatch.setenv("XLA_FLAGS", QUICK_CODE)


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a `meshfit` command in this process, and returns all that it printed."""
    from meshfit.cli.main import main

    monkeypatch.setattr(sys, "path", list(sys.path))

    def call(*words, status=0):
        capsys.readouterr()
        with warnings.catch_warnings(), pytest.raises(SystemExit) as exit:
            main(list(map(str, words)))
        printed = "".join(capsys.readouterr())
        assert exit.value.code == status, printed
        return printed

    return call


@pytest.fixture
def small_frozen(monkeypatch):
    """Frozen weights are stored apart however small they are."""
    monkeypatch.setattr("meshfit.checkpoints.frozen.LEAST_BYTES", 1)


@pytest.fixture(params=STRATEGIES)
def strategy(request):
    return request.param


@pytest.fixture(params=["cpu", "gpu", "tpu"])
def form(request, monkeypatch):
    """Gives the step that platform's form, here on the CPU."""
    from meshfit.step.forms import FORMS

    monkeypatch.setitem(FORMS, "cpu", FORMS[request.param])
    return request.param


@pytest.fixture
def small_fashion(tmp_path_factory):
    """A folder with the first 2,000 examples of each of Fashion-MNIST's files."""
    files = list(Path("/usr/share/datasets/fashion-mnist").glob("*.gz"))
    if not files:
        pytest.skip("needs Debian's dataset-fashion-mnist")
    folder = tmp_path_factory.mktemp("fashion")
    for file in files:
        size = 16 + 784 * 2000 if "images" in file.name else 8 + 2000
        (folder / file.name).write_bytes(
            gzip.compress(gzip.decompress(file.read_bytes())[:size], 1)
        )
    return folder


def _downloaded(name):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(name, "model.safetensors")
    except (OSError, RuntimeError) as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    return name


@pytest.fixture
def distilgpt2():
    return _downloaded("distilbert/distilgpt2")


@pytest.fixture
def smollm2():
    return _downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture
def minilm():
    return _downloaded("sentence-transformers/all-MiniLM-L6-v2")
