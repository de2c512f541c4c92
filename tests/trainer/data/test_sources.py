import dataclasses
import importlib
import os

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import (
    Weight,
    assert_close,
    configure,
    fit,
    make,
    plain_mlp,
    product,
    regression,
    trained,
    w,
    zero_weight,
)

import meshfit
from meshfit import data


class Recorder(Weight):
    def __init__(self, rngs):
        super().__init__()
        self.seen = nnx.Variable(jnp.full((12, 16), -1.0))


def record(model, batch, ctx):
    """Keeps each step's batch, as the devices got it, in the model."""
    rows = jnp.where(ctx.gather(ctx.mask), ctx.gather(batch["x"]), -1)
    model.seen[...] = model.seen[...].at[ctx.step, : len(rows)].set(rows)
    return 0 * product(model, batch, ctx)


def seen(source, strategy="jit", devices=2, **changes):
    config = configure(
        strategy, devices, **{"shuffle": True, "steps": 8, "batch_size": 8, **changes}
    )
    rows = np.asarray(fit(config, Recorder, source, record).state.variables["seen"])
    return rows[rows >= 0]


class Numbers:
    def __init__(self, count, make=lambda i: {"x": float(i)}):
        self.count, self.make, self.reads = count, make, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.reads.append(index)
        return self.make(index)


def test_epochs_run_into_each_other_and_each_is_shuffled_anew(strategy):
    order = seen({"x": np.arange(21.0)}, strategy, 4, batch_size=7, epochs=3).reshape(3, 21)
    assert (np.sort(order) == np.arange(21)).all()
    assert len({tuple(epoch) for epoch in order} | {tuple(range(21))}) == 4


def test_a_resume_with_another_batch_size_goes_on_from_the_same_example(strategy, tmp_path):
    source = {"x": np.arange(21.0)}
    seen(source, strategy, steps=3, workdir=tmp_path)
    resumed = seen(source, strategy, 4, batch_size=13, epochs=3, workdir=tmp_path)
    np.testing.assert_array_equal(resumed, seen(source)[:63])


def test_a_resume_reads_nothing_that_came_before_or_lies_beyond(tmp_path):
    seen(Numbers(1000), steps=3, shuffle=False, workdir=tmp_path)
    seen(source := Numbers(1000), steps=5, shuffle=False, workdir=tmp_path)
    assert source.reads == list(range(24, 40))


def jitter(example, rng):
    return {"x": example["x"] + rng.random()}


def test_augmentation_is_the_same_anywhere_and_after_a_resume(tmp_path):
    source = data.transform({"x": np.arange(21.0)}, jitter)
    unbroken = seen(source)
    assert len(set(unbroken % 1)) == 64
    seen(source, "fsdp", 8, steps=3, workdir=tmp_path, loader__workers=3)
    np.testing.assert_array_equal(seen(source, "jit", 3, workdir=tmp_path), unbroken)


@pytest.mark.slow
def test_worker_processes_give_the_same_batches():
    parent = os.getpid()

    def elsewhere(example, rng):
        assert os.getpid() != parent
        return {"x": example["x"] + rng.random()}

    source = {"x": np.arange(21.0)}
    got = seen(data.transform(source, elsewhere), loader={"workers": 2, "processes": True})
    np.testing.assert_array_equal(got, seen(data.transform(source, jitter)))


@pytest.mark.parametrize("kind", ["grain", "huggingface", "pandas", "list", "torch"])
def test_other_libraries_datasets_are_sources(kind):
    columns = {"x": np.arange(21.0), "name": [f"row {i}" for i in range(21)]}
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if kind == "grain":
        source = pytest.importorskip("grain").MapDataset.source(rows).map(dict)
    elif kind == "huggingface":
        source = pytest.importorskip("datasets").Dataset.from_dict(columns)
    elif kind == "pandas":
        source = pytest.importorskip("pandas").DataFrame(columns)
    elif kind == "torch":
        torch = importlib.import_module("torch")
        source = torch.utils.data.StackDataset(x=torch.arange(21.0), name=columns["name"])
    else:
        source = rows
    np.testing.assert_array_equal(seen(source), seen({"x": columns["x"]}))


@pytest.mark.parametrize("form", ["columns", "examples"])
def test_numbers_are_cast_and_text_is_dropped_with_one_notice(strategy, form, capsys):
    source = {"x": np.ones(40), "label": np.arange(40), "caption": np.array(["a cat"] * 40)}
    if form == "examples":
        source = Numbers(40, lambda i: {"x": 1.0, "label": i, "caption": b"a cat"})

    def loss(model, batch, ctx):
        assert {name: str(x.dtype) for name, x in batch.items()} == {
            "x": "float32",
            "label": "int32",
        }
        return product(model, batch, ctx)

    trainer = fit(
        configure(strategy, steps=3, eval_every=1),
        zero_weight,
        {"train": source, "test": source},
        loss,
    )
    assert w(trainer) == -3
    assert capsys.readouterr().err.count("'caption'") == 1


def failing(index):
    return {"x": 1 / (index - 37)}


BAD = {
    "overflow": (
        {"x": np.ones(40), "id": np.arange(40) * (np.arange(40) == 37) * 10**9},
        "field 'id', index 37: 37000000000 does not fit int32",
    ),
    "late overflow": (
        Numbers(40, lambda i: {"x": 1.0, "id": 2**40 * (i == 37)}),
        "field 'id', index 37: .* does not fit int32",
    ),
    "unequal": ({"x": np.ones(40), "y": np.ones(37)}, "field 'y', index 37: .* 'x' has 40"),
    "empty": ({"x": np.ones(0)}, "is empty"),
    "shape": (
        Numbers(40, lambda i: {"x": np.ones(2 + (i == 37))}),
        r"field 'x', index 37: shape \(3,\) differs from \(2,\)",
    ),
    "ragged column": (
        {"x": [[1.0] * (2 + (i == 37)) for i in range(40)]},
        "field 'x', index 37: shape",
    ),
    "exception": (Numbers(40, failing), "index 37: .*ZeroDivisionError"),
    "missing field": (
        Numbers(40, lambda i: {"xy"[i == 37]: 1.0}),
        r"index 37: the example has the fields \['y'\]",
    ),
    "none": (
        Numbers(40, lambda i: {"x": None if i == 37 else 1.0}),
        "field 'x', index 37: None is not a number",
    ),
    "generator": (iter([]), "from_stream"),
}


@pytest.mark.parametrize("kind", BAD)
def test_bad_data_is_named_by_split_field_and_index(strategy, kind):
    source, message = BAD[kind]

    def loss(model, batch, ctx):
        return product(model, batch, ctx) * batch.get("id", 1)

    with pytest.raises(meshfit.UsageError, match=f"Split 'train'.*{message}"):
        fit(configure(strategy, steps=5, batch_size=8), zero_weight, source, loss)


def test_an_unknown_split_suggests_one():
    trainer = make(configure(), zero_weight, {"train": np.ones(3), "test": np.ones(3)}, product)
    with pytest.raises(meshfit.UsageError, match="Did you mean 'test'"):
        trainer.evaluate("tests")


def test_buckets_pad_with_a_mask_and_compile_once_each(strategy):
    lengths = [1, 2, 3, 4, 1, 1, 7, 0, 2, 2, 2, 2]
    examples = [{"x": [float(n)] * n, "id": i} for i, n in enumerate(lengths)]
    shapes = set()

    def loss(model, batch, ctx):
        shapes.add(batch["x"].shape[1])
        return meshfit.Mean(product(model, batch, ctx), batch["x_mask"])

    source = data.pad_to_buckets(examples, (4, 8), value=99)
    config = configure(strategy, 2, steps=3, batch_size=4)
    trainer = fit(config, zero_weight, source, loss, outputs=lambda m, b, c: b["x_mask"])
    assert w(trainer) == pytest.approx(-(30 / 10 + 51 / 9 + 2))
    assert shapes == {4, 8}
    assert trainer.predict("train").sum(1).tolist() == lengths


def test_an_example_beyond_the_longest_bucket_is_refused_or_cut():
    examples = [{"x": np.ones(n)} for n in (2, 9)]
    with pytest.raises(meshfit.UsageError, match="index 1: length 9.*truncate=True"):
        fit(configure(batch_size=2), zero_weight, data.pad_to_buckets(examples, [4]), product)
    cut = data.pad_to_buckets(examples, [4], truncate=True)
    assert w(fit(configure(batch_size=2), zero_weight, cut, product)) == -6 / 8


def examples(start=0):
    columns = regression()
    return ({name: x[i] for name, x in columns.items()} for i in range(start, 96))


@pytest.mark.parametrize("start", [examples, lambda: examples()], ids=["seeks", "skips"])
def test_a_stream_resumes_exactly_and_ends_the_run_when_it_ends(start, tmp_path):
    trained("fsdp", data=data.from_stream(start), batch_size=13, steps=3, workdir=tmp_path)
    with pytest.warns(UserWarning, match="stream ended at step 7 of 50"):
        trainer = trained(
            "pmap", 2, data=data.from_stream(start), batch_size=13, steps=50, workdir=tmp_path
        )
    assert_close(trainer.state.params, plain_mlp(7, 13))
    assert trainer.evaluate("train") == pytest.approx(trainer.evaluate(regression()))


def test_token_files_are_cut_into_windows(tmp_path):
    np.arange(10, dtype=np.uint16).tofile(tmp_path / "a.bin")
    np.save(tmp_path / "b.npy", np.arange(60000, 60005, dtype=">u4"))
    source = data.from_tokens([tmp_path / "a.bin", tmp_path / "b.npy"], 4, dtype="uint16")
    trainer = make(configure(), zero_weight, source, None, outputs=lambda m, b, c: b)
    starts = np.array([[0], [4], [60000]])
    assert_close(
        trainer.predict("train"), {"inputs": starts + range(4), "targets": starts + range(1, 5)}, 0
    )
    for options, message in [({}, "give its dtype"), ({"dtype": "int64"}, "not a whole number")]:
        with pytest.raises(meshfit.UsageError, match=message):
            data.from_tokens(tmp_path / "a.bin", 4, **options)


def test_each_field_can_have_its_own_padding():
    source = data.pad_to_buckets([{"x": [1, 2], "y": [3]}], [3], value={"y": -100})
    trainer = make(configure(), zero_weight, source, product, outputs=lambda m, b, c: b)
    padded = trainer.predict("train")
    assert (padded["x"].tolist(), padded["y"].tolist()) == ([[1, 2, 0]], [[3, -100, -100]])


@pytest.mark.parametrize("wrap", [list, lambda rows: data.from_stream(lambda: rows)])
def test_text_and_none_in_a_tuple_keep_their_places(wrap):
    def loss(model, batch, ctx):
        assert batch[0] is None and batch[2] is None
        return model.w * batch[1]

    rows = [("a.png", np.float32(i), None) for i in range(32)]
    assert w(fit(configure(devices=2), zero_weight, wrap(rows), loss)) == -15.5


@dataclasses.dataclass
class Example:
    x: object


@pytest.mark.parametrize(
    "source", [[Example(1.0)] * 32, [{"x": 1.0, "more": Example(1.0)}] * 32, Example(np.ones(32))]
)
def test_a_dataclass_is_refused_by_name(source):
    with pytest.raises(meshfit.UsageError, match="Example is a dataclass.*dict or a namedtuple"):
        fit(configure(), zero_weight, source, None)


def test_predictions_keep_the_sources_order_though_training_shuffles():
    config = configure(devices=2, shuffle=True)
    trainer = make(config, zero_weight, np.arange(50), None, outputs=lambda m, batch, ctx: batch)
    assert trainer.predict("train").tolist() == list(range(50))
