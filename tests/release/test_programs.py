"""The release's docs and examples, taken from git and run on today's code."""

import json
import re
import subprocess
import tarfile

import numpy as np
import pytest
from decoders import tiny_llama, tiny_weights, tokenizer
from flax import nnx
from support import MLP, ROOT, blocks, command, configure, logged, make, regression, run, run_page

import meshfit

pytestmark = pytest.mark.release
COMMIT = "3d3b5d3"
PAGES = ["README.md", "api", "checkpoints", "data", "exactness", "getting-started", "layers"]
PAGES += ["logging", "memory", "pretrained", "recipes", "strategies"]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    words = ["git", "-C", ROOT, "archive", "-o", folder / "tar", COMMIT]
    subprocess.run([*words, "README.md", "docs", "examples"], check=True)
    with tarfile.open(folder / "tar") as archive:
        archive.extractall(folder, filter="data")
    # The README's second command reused a finished workdir for another config, which is refused.
    readme, flag = folder / "README.md", "--config.optimizer.learning_rate=1e-2"
    text = readme.read_text("utf-8")
    assert text.count(flag) == 1
    readme.write_text(text.replace(flag, f"{flag} --config.workdir=runs/faster"), "utf-8")
    return folder


def path(release, page):
    return release / (page if page == "README.md" else f"docs/{page}.md")


def test_no_page_with_code_is_left_out(release):
    assert set(filter(blocks, release.rglob("*.md"))) == {path(release, page) for page in PAGES}


@pytest.mark.parametrize("page", PAGES)
def test_the_docs_run(release, page, tmp_path, monkeypatch):
    run_page(path(release, page), release / "README.md", tmp_path, monkeypatch)


# What the docs show on the objects that meshfit hands to the user's code.
ATTRIBUTES = {
    "array": "annotation dtype expert_axis layer_axis own_axes path role shape",
    "ctx": "gather mask rngs step training",
    "decoder": "features generate losses",
    "placement": "bytes uneven",
    "plan": "best candidates overrides",
    "run": "finished held_out is_lead metrics step steps trainer",
    "state": "ema ema_variables opt_state params step variables",
    "strategy": "devices mesh options",
    "trainer": "config",
    "verification": "comparisons ok",
    "weight": "T shape",
}


def test_only_documented_names_are_pinned(release):
    pages = [page for page in release.rglob("*.md") if page.name != "architecture.md"]
    words = set(re.findall(r"\w+", "".join(page.read_text("utf-8") for page in pages)))
    names = json.loads((ROOT / f"tests/fixtures/release-{COMMIT}/names.json").read_text())
    pinned = {name.rpartition(".")[2] for name in names} | set(
        " ".join(ATTRIBUTES.values()).split()
    )
    assert pinned - words == set()


@pytest.mark.filterwarnings("ignore:Something behind self.loss")
def test_the_objects_that_users_are_given_keep_their_attributes(tmp_path):
    seen = {}

    def note(**objects):
        for kind, given in objects.items():
            seen[kind] = [name for name in ATTRIBUTES[kind].split() if not hasattr(given, name)]

    class Noting(meshfit.strategies.Jit):
        def layout(self, array):
            note(array=array, strategy=self)
            return super().layout(array)

    class Watching(meshfit.Callback):
        def on_start(self, run):
            note(run=run)

    def loss(model, batch, ctx):
        note(ctx=ctx)
        return (model(batch["x"]) - batch["y"]) ** 2

    trainer = make(configure(Noting, 2), MLP, regression(), loss)
    trainer.fit([Watching()])
    note(trainer=trainer, state=trainer.state, placement=trainer.placement())
    note(plan=meshfit.plan(trainer, memory="1GiB"), verification=meshfit.verify(trainer))
    note(decoder=meshfit.from_hub(tiny_llama(tmp_path), rngs=nnx.Rngs(0)))
    note(weight=meshfit.read_weights(tmp_path)["lm_head.weight"])
    assert seen == {kind: [] for kind in ATTRIBUTES}


SMALL_LLAMA = {"vocabulary": 8, "width": 16, "hidden": 32, "heads": 2, "layers": 2}
EXAMPLES = {
    **{name: [] for name in ("digits", "diffusion", "gan", "language_model", "ppo", "resnet")},
    **{name: ["model.name=base", "data.length=192"] for name in ("chat", "dpo")},
    "contrastive": ["batch_size=16"],
    "fashion_mnist": ["data.idx_dir=IDX", "data.dir=tfds"],
    "finetune_gpt2:lora": ["data.length=8", "batch_size=2"],
    "llama": ["data.length=8", *(f"model.{key}={n}" for key, n in SMALL_LLAMA.items())],
    "mixture_of_experts": ["batch_size=8", "model.length=8"],
}


def test_no_example_is_left_out(release):
    files = {file.stem for file in release.glob("examples/*.py")}
    assert files == {name.partition(":")[0] for name in EXAMPLES}


def write_chat_model(folder):
    wide = {"model.embed_tokens.weight": (112, 16), "lm_head.weight": (112, 16)}
    weights = tiny_weights() | {n: np.resize(tiny_weights()[n].T, s) for n, s in wide.items()}
    tokenizer().save_pretrained(tiny_llama(folder, weights, vocab_size=112))


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_examples_train(release, example, tmp_path, request):
    name, colon, variant = example.partition(":")
    flags = ["workdir=run", "steps=3", "epochs=None", "eval_every=0", *EXAMPLES[example]]
    if name == "fashion_mnist":
        flags = [f.replace("IDX", str(request.getfixturevalue("small_fashion"))) for f in flags]
    if name == "finetune_gpt2":
        request.getfixturevalue("distilgpt2")
    if name in ("chat", "dpo"):
        write_chat_model(tmp_path / "base")
    config = f"{release}/examples/{name}.py{colon}{variant}"
    words = command("train", "--config", config, "--cpu-devices", 2)
    run([*words, *(f"--config.{flag}" for flag in flags)], cwd=tmp_path)
    assert [line["step"] for line in logged(tmp_path / "run")] == [3]
