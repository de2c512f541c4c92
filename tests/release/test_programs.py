"""The release's docs and examples, taken from git and run on today's code."""

import subprocess
import tarfile

import pytest
from support import ROOT, blocks, command, logged, run, run_page

pytestmark = pytest.mark.release
COMMIT = "3fdfa28"
PAGES = ["README.md", "api", "checkpoints", "data", "exactness", "getting-started", "logging"]
PAGES += ["memory", "strategies"]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    words = ["git", "-C", ROOT, "archive", "-o", folder / "tar", COMMIT]
    subprocess.run([*words, "README.md", "docs", "examples"], check=True)
    with tarfile.open(folder / "tar") as archive:
        archive.extractall(folder, filter="data")
    # That call is new in tokenizers 1, which cannot be installed beside transformers.
    gpt2 = folder / "examples/finetune_gpt2.py"
    gpt2.write_text(gpt2.read_text().replace(".compile()", ""))
    return folder


def path(release, page):
    return release / (page if page == "README.md" else f"docs/{page}.md")


def test_no_page_with_code_is_left_out(release):
    assert set(filter(blocks, release.rglob("*.md"))) == {path(release, page) for page in PAGES}


@pytest.mark.parametrize("page", PAGES)
def test_the_docs_run(release, page, tmp_path, monkeypatch):
    run_page(path(release, page), release / "README.md", tmp_path, monkeypatch)


SMALL_LLAMA = {"vocabulary": 8, "width": 16, "hidden": 32, "heads": 2, "layers": 2}
EXAMPLES = {
    **{name: [] for name in ("digits", "diffusion", "language_model", "resnet")},
    "fashion_mnist": ["data.idx_dir=IDX", "data.dir=tfds"],
    "finetune_gpt2": ["data.length=8", "batch_size=2", "model.lora_rank=2", "freeze=*,!*/lora"],
    "llama": ["data.length=8", *(f"model.{key}={n}" for key, n in SMALL_LLAMA.items())],
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_examples_train(release, name, tmp_path, request):
    flags = ["workdir=run", "steps=3", "epochs=None", "eval_every=0", *EXAMPLES[name]]
    if name == "fashion_mnist":
        flags = [f.replace("IDX", str(request.getfixturevalue("small_fashion"))) for f in flags]
    if name == "finetune_gpt2":
        request.getfixturevalue("distilgpt2")
    words = command("train", "--config", release / f"examples/{name}.py", "--cpu-devices", 2)
    run([*words, *(f"--config.{flag}" for flag in flags)], cwd=tmp_path)
    assert [line["step"] for line in logged(tmp_path / "run")] == [3]
