"""A command replaces only its own earlier output, unedited and unread."""

import shutil

import pytest
import safetensors.numpy
from scaled import Scaled, fitted, forward, predictions, scaled, words
from support import assert_close, contents

from meshfit import UsageError


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    return fitted(tmp_path_factory.mktemp("run"), checkpoint__every=1)


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("w.safetensors", ["export"]),
        ("served", ["export", "--format=stablehlo"]),
        ("p.parquet", ["predict", "--split=train"]),
    ],
)
def test_a_file_is_replaced_only_by_its_own_run_while_unedited(
    name, command, trainer, cli, tmp_path
):
    own, out = trainer.config.workdir, tmp_path / name

    def write(workdir, *flags, status=0):
        return cli(*words(command[0], workdir, *command[1:], "--out", out, *flags), status=status)

    def assert_refused(workdir, reason):
        before = out.read_bytes()
        assert reason in (said := write(workdir, status=2)) and "--overwrite" in said
        assert out.read_bytes() == before

    out.write_text("Mine")
    assert_refused(own, "is not this run's own output")
    write(own, "--step=1", "--overwrite")
    early = out.read_bytes()
    write(own)
    assert out.read_bytes() != early
    assert_refused(shutil.copytree(own, tmp_path / "copy"), "is not this run's own output")
    out.write_bytes(b"?" + out.read_bytes()[1:])
    assert_refused(own, "has been edited")


def test_predict_spares_the_table_that_it_reads_even_if_it_wrote_it(trainer, cli, tmp_path):
    predict = words("predict", trainer.config.workdir, "--split=train", "--out")
    cli(*predict, table := tmp_path / "p.parquet")
    assert "is read by this run" in cli(*predict, table, f"--config.data.table={table}", status=2)
    assert_close(predictions(table), forward(trainer.state.params))


def test_a_report_replaces_a_report_and_nothing_else(trainer, cli, tmp_path):
    workdir, out = trainer.config.workdir, tmp_path / "page.html"
    before = contents(workdir)
    out.write_text("Mine")
    assert "is not a report" in cli("report", workdir, "--out", out, status=2)
    cli("report", workdir, "--out", workdir / "metrics.jsonl", "--overwrite", status=2)
    assert out.read_text() == "Mine" and contents(workdir) == before
    for flags in (["--overwrite"], []):
        cli("report", workdir, "--out", out, *flags)


def test_the_runs_own_files_are_not_replaced(trainer):
    workdir = trainer.config.workdir
    before = contents(workdir)
    with pytest.raises(UsageError, match="is not this run's own output"):
        trainer.export(workdir / "metrics.jsonl", "stablehlo")
    with pytest.raises(UsageError, match="has the run's checkpoints, or is among them"):
        trainer.export(workdir / "checkpoints/2/meshfit/metadata", "stablehlo", overwrite=True)
    assert contents(workdir) == before


def test_a_trainer_with_no_workdir_exports_its_current_state_over_its_own_file(trainer, tmp_path):
    own, out = scaled(None), tmp_path / "w.safetensors"
    own.export(out)
    own.fit()
    own.export(out, only="head")
    head = {f"head/{name}": x for name, x in own.state.params["head"].items()}
    assert_close(safetensors.numpy.load_file(out), head, 0)
    for other in (scaled(None), Scaled.load(trainer.config.workdir)):
        with pytest.raises(UsageError, match="is not this run's own output"):
            other.export(out)
    with pytest.raises(UsageError, match="is read by this run"):
        scaled(None, init_from=str(out)).export(out)


def test_a_run_that_began_again_is_another_run_and_no_export_may_damage_one(trainer, tmp_path):
    run, out = tmp_path / "run", tmp_path / "final.safetensors"
    fitted(run).export(out)
    with pytest.raises(UsageError, match="would damage the run in"):
        trainer.export(run / "checkpoints/2/w.safetensors", overwrite=True)
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(UsageError, match="is not this run's own output"):
        fitted(run, seed=7).export(out)
