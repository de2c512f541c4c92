import numpy as np
import pyarrow.parquet as pq
import pytest
from support import PROGRAM, regression

import meshfit
from meshfit.cli.main import main
from meshfit.export.owning import Claim
from meshfit.export.parquet import write_parquet

CLAIM = Claim("test", "a test's", overwrite=True)


def test_predict_writes_every_row_in_the_sources_order(tmp_path, capsys):
    where = ["--config", str(PROGRAM), f"--config.workdir={tmp_path}", "--config.batch_size=13"]
    out = tmp_path / "new" / "x.parquet"
    for words in (["train"], ["predict", "--split", "train", "--out", str(out)]):
        with pytest.raises(SystemExit, match="^0$"):
            main([*words, *where, "--config.shuffle=True"])
    assert "Wrote 96 rows from step 6" in capsys.readouterr().out
    np.testing.assert_array_equal(pq.read_table(out)["output"].to_pylist(), regression()["x"])


def test_rows_are_written_as_they_come(tmp_path):
    def batches():
        rng = np.random.default_rng(0)
        for count in range(4):
            yield {"a": {"b": rng.random((2**10, 2, 2**10))}, "n": np.full(2**10, count)}, {}
            (partial,) = tmp_path.glob(".partial-*/*")
            assert partial.stat().st_size > (count + 0.9) * 2**24

    assert write_parquet(batches(), str(tmp_path / "x.parquet"), CLAIM) == 2**12
    assert pq.read_schema(tmp_path / "x.parquet").names == ["a/b", "n"]


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    def batches():
        yield np.zeros((2**12, 2**10)), {}
        raise meshfit.RunError("a staged failure")

    (out := tmp_path / "x.parquet").write_text("old")
    with pytest.raises(meshfit.RunError):
        write_parquet(batches(), str(out), CLAIM)
    assert list(tmp_path.iterdir()) == [out] and out.read_text() == "old"


def test_the_command_keeps_fields(tmp_path, cli):
    where = ["--config", PROGRAM, f"--config.workdir={tmp_path}", "--config.steps=1"]
    cli("train", *where)
    cli("predict", *where, "--split=train", "--keep=y", "--out", out := tmp_path / "y.parquet")
    np.testing.assert_array_equal(pq.read_table(out)["y"].to_pylist(), regression()["y"])


def test_a_kept_field_may_show_its_type_late(tmp_path):
    first, second = {"id": [1, 2], "note": [None, None]}, {"id": [2**63, 3], "note": ["a", None]}
    batches = [(np.zeros((2, 2**20)), first), (np.zeros((2, 1)), second)]
    write_parquet(batches, str(out := tmp_path / "x.parquet"), CLAIM)
    assert pq.read_table(out, columns=list(first)).to_pydict() == {
        n: first[n] + second[n] for n in first
    }


@pytest.mark.parametrize(
    "outputs, kept, message",
    [
        ({"a/b": np.ones(2), "a": {"b": np.ones(2)}}, {}, "Two columns would be named 'a/b'"),
        ({"a": {"b": np.ones(2)}}, {"a/b": [1, 2]}, "Two columns would be named 'a/b'"),
        (np.ones(2), {"id": [1, "a"]}, "'id' cannot be kept"),
    ],
)
def test_no_column_is_dropped(outputs, kept, message, tmp_path):
    with pytest.raises(meshfit.UsageError, match=message):
        write_parquet([(outputs, kept)], str(tmp_path / "x.parquet"), CLAIM)
