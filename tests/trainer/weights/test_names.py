"""`weight_names`: users' own models, in from published names and out again."""

import json

import numpy as np
import pytest
import safetensors.numpy
from decoders import export
from flax import nnx
from support import assert_same, mlp

import meshfit

SHAPES = {"embed.weight": (3, 4), "head.bias": (2,)}
for i in range(2):
    SHAPES |= {f"a.{i}.weight": (6, 4), f"b.{i}.weight": (6, 4), f"b.{i}.bias": (6,)}
THEIRS = {n: np.random.default_rng(i).random(SHAPES[n], "f") for i, n in enumerate(SHAPES)}
NAMES = {
    "table/embedding": "embed.weight",
    "listed/{i}/kernel": "a.{i}.weight.T",
    "stack/{i}/kernel": "b.{i}.weight.T",
    "stack/{i}/bias": "b.{i}.bias",
}


def model(rngs):
    return nnx.Dict(
        table=nnx.Embed(3, 4, rngs=rngs),
        listed=nnx.List([nnx.Linear(4, 6, use_bias=False, rngs=rngs) for _ in range(2)]),
        stack=meshfit.layers.Stack(lambda r: nnx.LinearGeneral(4, (2, 3), rngs=r), 2, rngs=rngs),
        head=nnx.Dict(bias=nnx.Param(np.zeros(2, "f"))),
    )


@pytest.fixture
def start(tmp_path):
    (folder := tmp_path / "theirs").mkdir()
    safetensors.numpy.save_file(THEIRS, folder / "model.safetensors")
    (folder / "config.json").write_text('{"model_type": "own"}')

    def trainer(names=NAMES):
        methods = {"weight_names": lambda: names}
        return mlp("fsdp", 2, model=model, methods=methods, init_from=str(folder))

    return trainer


def test_arrays_come_in_and_go_out_under_their_names(start, tmp_path):
    trainer = start()
    params = trainer.state.params
    assert_same(params["listed"][1]["kernel"], THEIRS["a.1.weight"].T)
    assert_same(params["stack"]["kernel"][1], THEIRS["b.1.weight"].T.reshape(4, 2, 3))
    assert_same(params["stack"]["bias"][0], THEIRS["b.0.bias"].reshape(2, 3))
    out = export(trainer, tmp_path / "out", "hub")
    expected = {name.replace("head.", "head/"): array for name, array in THEIRS.items()}
    assert_same(safetensors.numpy.load_file(out / "model.safetensors"), expected)
    assert json.loads((out / "config.json").read_text()) == {
        "model_type": "own",
        "dtype": "float32",
    }


@pytest.mark.parametrize(
    "names, message",
    [
        ({"listed/{i}/kernal": "a.{i}.weight"}, r"matches no array.*'listed/\{i\}/kernel'"),
        ({"listed/{i}/kernel": "a.{i}.weight"}, r"a.0.weight is \(6, 4\).*any .T"),
        ({"listed/{i}/kernel": "a.0.weight.T"}, "must both have"),
        ({"head/bias": "head.bias.T"}, ".T is for a matrix"),
        ([("head/bias", "head.bias")], "Return a dict"),
    ],
)
def test_a_mistake_in_the_table_is_named(start, names, message):
    trainer = start(names)
    with pytest.raises(meshfit.UsageError, match=message):
        _ = trainer.state


def test_a_convolution_has_pytorchs_axes_on_its_way_in_and_out(tmp_path):
    theirs = {"conv.weight": np.random.default_rng(0).random((4, 4, 2, 3), "f")}
    safetensors.numpy.save_file(theirs, tmp_path / "in.safetensors")

    def convolution(rngs):
        return nnx.Conv(4, 4, (2, 3), use_bias=False, rngs=rngs)

    trainer = mlp("fsdp", 2, model=convolution, init_from=str(tmp_path / "in.safetensors"))
    trainer.weight_names = lambda: {"kernel": "conv.weight.T"}
    assert_same(trainer.state.params["kernel"], np.einsum("oihw->hwio", theirs["conv.weight"]))
    assert_same(safetensors.numpy.load_file(export(trainer, tmp_path / "out.safetensors")), theirs)
