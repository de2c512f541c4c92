"""What `meshfit export` writes, and what it leaves when it fails."""

import collections
import json
import os
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from decoders import export, tiny_llama, tiny_weights, tuner
from flax import nnx
from support import MLP, PROGRAM, assert_close, assert_same, contents, mlp, regression, run

import meshfit
from meshfit.cli.main import main
from meshfit.export import drafts, writing
from meshfit.export.owning import Claim


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    folder = tiny_llama(tmp_path_factory.mktemp("llama"), torch_dtype="bfloat16")
    for name in ("tokenizer.json", "generation_config.json", "training_args.bin"):
        (folder / name).write_text("{}")
    return tuner(folder, "fsdp", 2)


def test_a_folder_has_its_config_tokenizer_and_shards(decoder, tmp_path, monkeypatch):
    monkeypatch.setattr(drafts, "SHARD_BYTES", 6000)
    out = export(decoder, tmp_path / "out", "hub", dtype="float16")
    shards = {f"model-0000{n}-of-00002.safetensors" for n in (1, 2)}
    others = {"config.json", "generation_config.json", "tokenizer.json", "meshfit_export.json"}
    assert contents(out).keys() == {*shards, *others, "model.safetensors.index.json"}
    assert json.loads((out / "config.json").read_text())["torch_dtype"] == "float16"
    got = {name: np.asarray(array) for name, array in meshfit.read_weights(out).items()}
    assert_same(got, {name: array.astype("float16") for name, array in tiny_weights().items()})

    monkeypatch.undo()
    (out / "README.md").write_text("Mine")
    export(decoder, out, "hub")
    assert contents(out).keys() == {*others, "model.safetensors", "README.md"}
    assert os.listdir(tmp_path) == ["out"]


def test_the_host_holds_about_one_shard(tmp_path, monkeypatch):
    def piece(index):
        return writing.Piece(str(index), (2**18,), np.dtype("f"), lambda: np.ones(2**18, "f"))

    monkeypatch.setattr(drafts, "SHARD_BYTES", 2**22)
    tracemalloc.start()
    with drafts.drafted(tmp_path / "out", Claim("test", "a test's"), 0, {}) as draft:
        draft.add_shards([piece(index) for index in range(32)])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 2**22 <= peak < 1.5 * 2**22


@pytest.mark.parametrize("kind, name", [("hub", "out"), ("safetensors", "out.safetensors")])
def test_a_failed_export_leaves_the_earlier_one_whole(decoder, kind, name, tmp_path, monkeypatch):
    def full_disk(arrays, file, metadata):
        file.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    export(decoder, tmp_path / name, kind)
    before = contents(tmp_path)
    monkeypatch.setattr(safetensors.numpy, "save_file", full_disk)
    with pytest.raises(meshfit.UsageError, match="cannot be written.*No space left"):
        export(decoder, tmp_path / name, kind, dtype="float16")
    assert contents(tmp_path) == before and os.listdir(tmp_path) == [name]


def test_an_export_that_was_killed_between_its_renames_is_recovered(decoder, tmp_path):
    (export(decoder, tmp_path / "out", "hub") / "README.md").write_text("Mine")
    before = contents(tmp_path)
    (tmp_path / "out").rename(tmp_path / ".out.previous")
    (tmp_path / ".out.partial").mkdir()
    export(decoder, tmp_path / "out", "hub")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "out, kind, options, message",
    [
        (".", "hub", {}, r"has files \(.*notes.txt\), and is not this run's own"),
        ("notes.txt", "hub", {}, "cannot be written"),
        ("folder.safetensors", "safetensors", {}, "is a folder"),
        ("out", "adapter", {}, "this has no adapters"),
        ("out", "hub", {"only": ["layers"]}, "Have --only name all of it"),
        ("out.safetensors", "safetensors", {"only": ["layer"]}, "--only: 'layer' matches no array"),
        ("out", "stablehlo", {}, "must define outputs"),
    ],
)
def test_a_refusal_writes_nothing(decoder, out, kind, options, message, tmp_path):
    (tmp_path / "notes.txt").write_text("Mine")
    (tmp_path / "folder.safetensors").mkdir()
    with pytest.raises(meshfit.UsageError, match=message):
        export(decoder, tmp_path / out, kind, **options)
    assert contents(tmp_path) == {"notes.txt": b"Mine"}


def test_only_and_dtype_choose_and_cast(tmp_path):
    def model(rngs):
        return nnx.Dict(net=MLP(rngs), count=nnx.Variable(jnp.int32(3)), big=nnx.Param(1e6))

    trainer, out = mlp(devices=1, model=model), tmp_path / "out.safetensors"
    export(trainer, out, only=["net/up", "count", "!*/bias"], dtype="bfloat16")
    got, kernel = safetensors.numpy.load_file(out), trainer.state.params["net"]["up"]["kernel"]
    assert {n: x.dtype for n, x in got.items()} == {"net/up/kernel": "bfloat16", "count": "int32"}
    assert_same(got["net/up/kernel"], np.asarray(kernel).astype("bfloat16"))
    assert safetensors.numpy.load_file(export(trainer, out, only=["!net"])).keys() == {
        "count",
        "big",
    }
    with pytest.raises(meshfit.UsageError, match="big does not fit float16"):
        export(trainer, out, dtype="float16")
    with pytest.raises(meshfit.UsageError, match="Use meshfit.from_hub, or set init_from"):
        export(trainer, tmp_path / "out", "hub")


@pytest.mark.parametrize(
    "words, message",
    [
        ("--out a.safetensors --format hub", "does not suit --format hub"),
        ("--out gs://bucket/a --format adapter", "Export to a disk, and upload that"),
        ("--out s3://bucket/a.safetensors", "Export to a disk, and upload that"),
        ("--out a.bin --format stablehlo --only up", "--only does not apply"),
    ],
)
def test_the_command_refuses_before_it_loads_anything(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["export", "--config", str(PROGRAM), *words.split()])
    assert message in capsys.readouterr().err


SERVE = """
import json, sys, jax, numpy as np
program = jax.export.deserialize(open(sys.argv[1], "rb").read())
x = np.load(sys.argv[2])
print(json.dumps([program.call({"x": x[:n]})["y"].tolist() for n in (1, 7)]))
assert not {"meshfit", "flax", "support"} & set(sys.modules)
"""


def outputs(model, batch, ctx):
    return collections.namedtuple("Own", "y")(model(batch["x"].reshape(len(batch["x"]), -1)))


@pytest.mark.slow
def test_stablehlo_serves_any_batch_without_meshfit(tmp_path):
    def model(rngs):
        return MLP(rngs, width=512, dropout=0.5)

    trainer, x = mlp("fsdp", 2, model=model, methods={"outputs": outputs}), regression(7)["x"]
    up, down = (jax.device_get(trainer.state.params[name]) for name in ("up", "down"))
    expected = np.tanh(x @ up["kernel"] + up["bias"]) @ down["kernel"] + down["bias"]
    np.save(tmp_path / "x.npy", x)
    out = export(trainer, tmp_path / "full", "stablehlo")
    one, seven = json.loads(run([sys.executable, "-c", SERVE, out, tmp_path / "x.npy"]).stdout)
    assert_close(np.array(one + seven), np.concatenate([expected[:1], expected]))

    half = export(trainer, tmp_path / "half", "stablehlo", dtype="bfloat16").read_bytes()
    assert out.stat().st_size - len(half) > 0.9 * 2 * (up["kernel"].size + down["kernel"].size)
    assert_close(jax.export.deserialize(half).call({"x": x})["y"], expected, 0.02)


def test_stablehlo_refuses_outputs_that_depend_on_other_rows(tmp_path):
    def gathering(model, batch, ctx):
        return model(batch["x"]) - ctx.gather(batch["y"]).mean(0)

    def centred(model, batch, ctx):
        return model(batch["x"] - batch["x"].mean(0))

    for function in (gathering, centred):
        with pytest.raises(meshfit.UsageError, match="computes each row alone"):
            export(mlp(devices=1, methods={"outputs": function}), tmp_path / "out", "stablehlo")
