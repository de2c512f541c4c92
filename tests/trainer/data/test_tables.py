"""`datasets` tables, sources that read in batches, missing values, and the fields that are kept."""

import collections

import numpy as np
import pytest
from support import assert_same, configure, fit, make, product, w, zero_weight

import meshfit
from meshfit import data

datasets = pytest.importorskip("datasets")
Pair = collections.namedtuple("Pair", ["x", "other"])


def predicted(source, outputs=lambda model, batch, ctx: batch, keep=(), **changes):
    config = configure(devices=2, batch_size=4, **changes)
    return make(config, zero_weight, source, None, outputs=outputs).predict("train", keep)


def test_a_table_gives_the_same_arrays_by_columns_as_by_rows():
    rng = np.random.default_rng(0)
    columns = {
        "tokens": rng.integers(0, 255, (9, 5), np.uint8),
        "grid": rng.random((9, 2, 3), np.float32),
        "label": np.arange(9) % 2,
        "flag": np.arange(9) > 3,
    }
    table = datasets.Dataset.from_dict(columns | {"name": list("abcdefghi")})
    table = table.cast_column("label", datasets.ClassLabel(names=["no", "yes"]))
    source = data.take(table.select(range(8, -1, -1)), [0, 3, 4, 5, 8])
    by_columns, by_rows = predicted(source), predicted(data.transform(source, lambda x, rng: x))
    assert_same(by_columns, {name: x[[8, 5, 4, 3, 0]] for name, x in columns.items()})
    assert repr(by_columns) == repr(by_rows)


def test_images_come_out_as_arrays():
    from PIL import Image

    pixels = np.random.default_rng(0).integers(0, 255, (5, 64, 48, 3), np.uint8)
    table = datasets.Dataset.from_dict({"image": list(map(Image.fromarray, pixels))})
    assert_same(predicted(table), {"image": pixels})


class Batched:
    def __init__(self):
        self.calls = []

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return {"x": 1 / (index - 9)}

    def __getitems__(self, indices):
        self.calls.append(indices)
        return [Batched.__getitem__(self, index) for index in indices]


def test_getitems_is_used_unless_a_subclass_reads_otherwise():
    class Doubled(Batched):
        def __getitem__(self, index):
            return {"x": 2.0 * index}

    predicted(data.take(data.mix({"a": (data.take(source := Batched(), [7, 6, 5, 4]), 1)}), 4))
    assert source.calls == [[7, 6, 5, 4]]
    assert predicted(Doubled())["x"].tolist() == list(range(0, 16, 2))


def with_a_gap(form, rows, name):
    columns = {"x": [1.0] * 80, "other": [2.0] * 80}
    columns[name] = [None if row in rows else x for row, x in enumerate(columns[name])]
    if form == "namedtuples":
        return list(map(Pair, *columns.values()))
    if form == "lists":
        columns[name] = [[x, 1.0] for x in columns[name]]
    table = datasets.Dataset.from_dict(columns)
    return data.transform(table, lambda x, rng: x) if form == "rows" else table


@pytest.mark.parametrize(
    "form, rows",
    [("table", [70]), ("table", range(80)), ("rows", [0]), ("lists", [70]), ("namedtuples", [70])],
)
def test_a_missing_value_is_refused_only_in_a_field_that_is_read(form, rows):
    def loss(model, batch, ctx):
        return model.w * (batch.x if form == "namedtuples" else batch["x"])

    config = configure(devices=1, batch_size=40, steps=2, steps_per_call=1)
    assert w(fit(config, zero_weight, with_a_gap(form, rows, "other"), loss)) == pytest.approx(-2)
    with pytest.raises(meshfit.UsageError, match=f"field 'x', index {rows[0]}: .* is missing"):
        fit(config, zero_weight, with_a_gap(form, rows, "x"), loss)


def test_reading_numbers_that_were_saved_as_text_is_explained():
    with pytest.raises(meshfit.UsageError, match="field 'x' is not numeric"):
        predicted(datasets.Dataset.from_dict({"x": ["0.5"], "y": [1]}), lambda m, b, c: b["x"])


def test_rows_of_other_lengths_in_a_table_are_named():
    with pytest.raises(meshfit.UsageError, match=r"field 'x', index 2: shape \(3,\)"):
        predicted(datasets.Dataset.from_dict({"x": [[1, 2], [3, 4], [5, 6, 7], [8]]}))


IDS = {"id": [2**62 + i for i in range(6)], "name": [f"é {i}" for i in range(6)], "x": range(6)}
ROWS = [dict(zip(IDS, row, strict=True)) for row in zip(*IDS.values(), strict=True)]


@pytest.mark.parametrize(
    "source",
    [
        {name: np.array(column) for name, column in IDS.items()},
        datasets.Dataset.from_dict(IDS),
        data.from_stream(lambda: ROWS, shuffle=6),
        data.transform(ROWS, lambda row, rng: {"x": row["x"], "name": 0}),
    ],
    ids=["arrays", "table", "stream", "transformed"],
)
def test_kept_fields_are_untouched_and_beside_their_outputs(source):
    result = predicted(source, lambda m, b, c: 2 * b["x"], ("id", "name"), loader__workers=2)
    expected = {"output": [0, 2, 4, 6, 8, 10], "id": IDS["id"], "name": IDS["name"]}
    assert {name: x.tolist() for name, x in result.items()} == expected


def test_ids_that_no_device_could_hold_do_not_hinder_training():
    assert w(fit(configure(devices=1, batch_size=6), zero_weight, ROWS, product)) == -2.5


@pytest.mark.parametrize(
    "keep, message", [("ids", "no field 'ids' to keep. Did you mean 'id'"), ("x", "both a field")]
)
def test_what_cannot_be_kept_is_refused(keep, message):
    with pytest.raises(meshfit.UsageError, match=message):
        predicted(ROWS, lambda m, b, c: {"x": b["x"]}, keep)


TEXT = {
    "lists": [["a"], [], ["b", "c"], None, [], [], [], [], ["d"]],
    "lists that begin empty": [[], [], [], [], ["a"], [], ["b", "c"], [], []],
    "structs": [{"url": "a"}] * 5 + [None, {"url": "b"}, None, None],
}


@pytest.mark.parametrize("form", [list, datasets.Dataset.from_list], ids=["rows", "table"])
@pytest.mark.parametrize("notes", TEXT.values(), ids=TEXT)
def test_text_may_be_empty_or_missing_in_some_rows(notes, form):
    source = form([{"x": x, "notes": own} for x, own in enumerate(notes)])
    config = configure(devices=1, batch_size=2, steps=4, steps_per_call=1, shuffle=False)
    assert w(fit(config, zero_weight, source, product)) == -(0.5 + 2.5 + 4.5 + 6.5)


def test_the_parts_of_a_mixture_may_differ_in_their_text():
    parts = {"a": ([{"x": 1, "url": "a"}], 1), "b": ([{"x": 2, "meta": {"path": "b"}}], 1)}
    assert_same(predicted(data.take(data.mix(parts), 4)), {"x": np.array([1, 2, 1, 2])})


def test_reading_a_struct_of_text_is_explained():
    with pytest.raises(meshfit.UsageError, match="field 'meta' is not numeric"):
        predicted([{"x": 1, "meta": {"url": "a"}}], lambda m, b, c: b["meta"]["url"])


def test_a_tables_format_neither_rounds_kept_ids_nor_hides_a_gap():
    table = datasets.Dataset.from_dict({"id": [2**60 + 1, None, 3], "x": [1, 2, 3]})
    source = data.take(table.with_format("numpy"), [0, 1])
    assert predicted(source, lambda m, b, c: b["x"], ["id"])["id"].tolist() == [2**60 + 1, None]
    with pytest.raises(meshfit.UsageError, match=r"field 'id', index 1: .* is missing"):
        predicted(source, lambda m, b, c: b["id"], ["x"])


def test_one_row_of_a_table_for_pandas_is_read_as_several_are():
    table = datasets.Dataset.from_dict({"x": range(5)}).with_format("pandas")
    assert predicted(table)["x"].tolist() == [0, 1, 2, 3, 4]


def test_a_palettes_indices_do_not_pass_for_greys():
    from PIL import Image

    images = [Image.new("RGB", (2, 2), "red").convert(mode) for mode in "LLLLP"]
    with pytest.raises(meshfit.UsageError, match="index 4: the image has mode 'P'"):
        predicted([{"image": image} for image in images])


def test_a_path_is_no_source():
    with pytest.raises(meshfit.UsageError, match="Read files with the datasets library"):
        predicted("rows.csv")


def test_an_error_in_a_shuffled_stream_does_not_pass_its_place_for_a_row():
    source = data.from_stream(lambda: [{"x": 1.0}] * 3 + [{"x": "one"}], shuffle=2)
    with pytest.raises(meshfit.UsageError, match=r"index \d after shuffling"):
        fit(configure(devices=1, batch_size=4), zero_weight, source, product)
