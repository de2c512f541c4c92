import numpy as np
import pytest
from support import assert_same

import meshfit
from meshfit.data import from_stream, mix, pack, take


def examples(*lengths):
    return [{"x": np.full(n, i + 1), "note": "text"} for i, n in enumerate(lengths)]


def test_a_row_has_whole_examples_with_segments_and_positions():
    first, second = pack(examples(2, 4, 3), 6)
    expected = {"x": [2, 2, 2, 2, 1, 1], "segments": [1] * 4 + [2] * 2}
    assert {n: x.tolist() for n, x in first.items()} == expected | {"positions": [0, 1, 2, 3, 0, 1]}
    expected = {"x": [3, 3, 3, 0, 0, 0], "segments": [1] * 3 + [0] * 3}
    assert {n: x.tolist() for n, x in second.items()} == expected | {
        "positions": [0, 1, 2, 0, 0, 0]
    }


def test_each_example_is_there_once_and_little_is_padding():
    lengths = np.random.default_rng(0).lognormal(5, 0.8, 1000).clip(1, 1024).astype(int)
    rows = np.stack([row["x"] for row in pack(examples(*lengths), 1024)])
    assert_same(np.bincount(rows.ravel())[1:], lengths)
    assert sum(len(set(row) - {0}) for row in rows) == 1000
    assert (rows > 0).mean() > 0.98


def test_an_example_that_is_too_long_is_named_unless_it_may_be_cut():
    with pytest.raises(
        meshfit.UsageError, match="index 1: the example has 9 tokens.*truncate=True"
    ):
        pack(examples(2, 9), 4)
    rows = pack([{"x": [5, 6]}, {"x": list(range(9))}], 4, truncate=True)
    assert [row["x"].tolist() for row in rows] == [[0, 1, 2, 3], [5, 6, 0, 0]]


@pytest.mark.parametrize("seed", range(4))
def test_rows_are_filled_with_the_longest_example_that_fits(seed):
    lengths = np.random.default_rng(seed).integers(1, 4 + 6 * seed, 200)
    waiting, expected = sorted(range(200), key=lambda i: -lengths[i]), []
    while waiting:
        row = []
        for index in waiting.copy():
            if len(row) + lengths[index] <= 24:
                row += [index + 1] * lengths[index]
                waiting.remove(index)
        expected.append(row + [0] * (24 - len(row)))
    assert [row["x"].tolist() for row in pack(examples(*lengths), 24)] == expected


def test_split_loses_no_token_and_keeps_positions_within_a_row():
    rows = list(pack([{"x": np.arange(1, 11)}, {"x": np.array([21, 22])}], 4, split=True))
    assert [row["x"].tolist() for row in rows] == [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 21, 22]]
    assert [row["positions"].tolist() for row in rows[1:]] == [[0, 1, 2, 3], [0, 1, 0, 1]]
    with pytest.raises(meshfit.UsageError, match="Set one"):
        pack(examples(2), 4, split=True, truncate=True)


@pytest.mark.parametrize("field, unlearned", [("weights", 0), ("targets", -100)])
def test_what_truncation_leaves_with_nothing_to_learn_is_dropped(field, unlearned, capsys):
    late, early = ({field: [unlearned] * n + [7] * (6 - n)} for n in (4, 3))
    (row,) = pack([late, early, late], 4, truncate=True)
    assert row[field].tolist() == [unlearned] * 3 + [7]
    assert "dropped 2 of those" in capsys.readouterr().err
    with pytest.raises(meshfit.UsageError, match="none of the 2 examples has anything left"):
        pack([late, late], 4, truncate=True)


def test_it_composes_with_take_and_mix():
    parts = {"a": (pack(take(examples(2, 2, 9), 2), 4), 1), "b": (pack(examples(3), 4), 1)}
    rows = sorted(row["x"].tolist() for row in take(mix(parts), 2))
    assert rows == [[1, 1, 1, 0], [1, 1, 2, 2]]


@pytest.mark.parametrize(
    "source, message",
    [
        ([{"x": [1, 2], "label": 1}], "one entry for each token"),
        ([{"x": [1]}, {"x": [1.5]}], "index 1: the fields are x float64"),
        ([{"text": "Hello"}], "Tokenise text"),
        ([{"positions": [0]}], "adds the field 'positions'"),
        (from_stream(lambda: examples(1)), "needs a source with a length"),
        (mix({"a": (examples(1), 1)}), "A mixture is endless"),
    ],
)
def test_what_cannot_be_packed_is_refused(source, message):
    with pytest.raises(meshfit.UsageError, match=message):
        pack(source, 4)


def test_an_example_that_changes_its_length_is_refused():
    rows = pack(source := examples(2, 2), 4)
    source[1]["x"] = np.ones(1, int)
    with pytest.raises(meshfit.UsageError, match="had 2 tokens, and now has 1"):
        rows[0]
