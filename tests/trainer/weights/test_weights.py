import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from support import (
    Weight,
    assert_close,
    assert_same,
    configure,
    fit,
    make,
    mlp,
    plain_mlp,
    trained,
    w,
)

import meshfit


def flat(params, separator="/"):
    return {f"{a}{separator}{b}": np.asarray(x) for a, d in params.items() for b, x in d.items()}


@pytest.fixture(scope="module")
def params():
    return plain_mlp(3)


@pytest.mark.parametrize("kind", ["npz", "safetensors", "shards", "index", "run", "step"])
def test_init_from(kind, params, tmp_path):
    path = tmp_path / f"weights.{kind}"
    if kind == "npz":
        np.savez(path, **flat(params))
    elif kind == "safetensors":
        safetensors.numpy.save_file(flat(params, "."), path)
    elif kind in ("shards", "index"):
        for name in params:
            safetensors.numpy.save_file(
                flat({name: params[name]}), tmp_path / f"{name}.safetensors"
            )
        index = {"weight_map": {name: f"{name.split('/')[0]}.safetensors" for name in flat(params)}}
        (tmp_path / "index.json").write_text(
            json.dumps(index, indent=1), "utf-8-sig", newline="\r\n"
        )
        path = tmp_path if kind == "shards" else tmp_path / "index.json"
    else:
        trained("fsdp", 4, workdir=tmp_path, steps=3)
        path = tmp_path if kind == "run" else tmp_path / "checkpoints/3"
    trainer = mlp("fsdp", init_from=path, seed=5, ema_decay=0.9)
    assert trainer.step == 0
    assert_close([trainer.state.params, trainer.state.ema], [params, params])


def test_bfloat16_safetensors_are_read(params, tmp_path):
    narrow = jax.tree.map(lambda x: x.astype(jnp.bfloat16), params)
    safetensors.numpy.save_file(flat(narrow), tmp_path / "w.safetensors")
    got = mlp("fsdp", init_from=tmp_path / "w.safetensors").state.params
    assert_same(got, jax.tree.map(lambda x: x.astype("f"), narrow))


def test_each_device_reads_only_its_slice_and_a_resume_reads_nothing(params, tmp_path, capsys):
    reads, kernel = [], params["up"]["kernel"].copy()

    class Watched:
        shape = kernel.shape

        def __getitem__(self, index):
            reads.append(kernel[index].shape)
            return kernel[index]

    methods = {"make_weights": lambda: {"up": {"kernel": Watched()}, "extra": np.ones(1)}}
    for steps in (1, 2):
        trained("fsdp", methods=methods, workdir=tmp_path, steps=steps)
    assert reads == [(16, 4)] * 8
    assert_same(kernel, params["up"]["kernel"])
    report = capsys.readouterr().err
    assert (
        "afresh: down/bias, down/kernel, up/bias" in report
        and "Unused in the starting weights: extra" in report
    )


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"up/kernel": np.ones((32, 16))}, r"up/kernel is \(32, 16\) but the model has \(16, 32\)"),
        ({"fc1.weight": np.ones(3)}, "None of the starting weights"),
    ],
)
def test_weights_that_do_not_fit_are_refused(weights, message):
    with pytest.raises(meshfit.UsageError, match=message):
        mlp(methods={"make_weights": lambda: weights}).fit()


def test_bad_files_are_named(tmp_path):
    (tmp_path / "pointer.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(meshfit.UsageError, match="pointer.safetensors cannot be read"):
        mlp(init_from=tmp_path / "pointer.safetensors").fit()
    with pytest.raises(meshfit.UsageError, match="absent.npz do not exist"):
        mlp(init_from=tmp_path / "absent.npz").fit()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_checkpoint_is_checked_whether_or_not_it_is_cast(dtype, tmp_path):
    values = np.random.default_rng(0).normal(size=20000).astype("f")
    rest = {"x": np.zeros(32, "f")}, lambda model, batch, ctx: batch["x"] * model.w[...].sum()
    fit(configure(devices=1, workdir=tmp_path), lambda _: Weight(values), *rest)

    def start():
        config = configure("fsdp", 2, init_from=tmp_path)
        return w(make(config, lambda _: Weight(jnp.zeros(20000, dtype)), *rest))

    assert_same(start(), values.astype(dtype))
    file = max(tmp_path.glob("checkpoints/1/state/**/d/*"), key=lambda path: path.stat().st_size)
    clean = file.read_bytes()
    for spot in range(len(clean) // 2, len(clean) // 2 + 4):
        file.write_bytes(clean[:spot] + bytes([clean[spot] ^ 0x10]) + clean[spot + 1 :])
        with pytest.raises(meshfit.UsageError, match="checksum of w|w cannot be read"):
            start()
