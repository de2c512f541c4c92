"""Today's code gives what the releases gave. Never rewrite the fixtures to make these pass."""

import importlib.util
import json
import shutil

import jax
import numpy as np
import pytest
import recording
import stored_runs
from support import ROOT

import meshfit

RELEASE = ROOT / "tests/fixtures/release-3d3b5d3"
EARLIER = ROOT / "tests/fixtures/release-3fdfa28"


def pinned(part, release=RELEASE):
    return json.loads((release / f"{part}.json").read_text())


def assert_close(got, expected, tolerance=1e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, tolerance, tolerance), got, expected)


def test_every_name_takes_the_calls_that_it_took():
    now = recording.names()
    names = pinned("names")
    # Exact by default, as the changelog says. Every call that it took still works.
    names["meshfit.metrics.auroc"][-1] = ["bins", "POSITIONAL_OR_KEYWORD", "None"]
    for name, before in names.items():
        assert name in now
        if before is not None:
            by_place = [p for p in before if "POSITIONAL" in p[1]]
            assert now[name][: len(by_place)] == by_place, name
            added = [p for p in now[name] if p not in before]
            assert all(p in now[name] for p in before), name
            assert all(default is not None for _, _, default in added), name


def test_every_key_keeps_its_default_and_every_flag_stays():
    changed = {"checkpoint.every_seconds": "1800.0"}  # As the changelog says.
    assert (pinned("config") | changed).items() <= recording.config_keys().items()
    flags = recording.flags()
    for command, before in pinned("flags").items():
        assert before and set(before) <= set(flags[command])


@pytest.mark.parametrize("way", recording.DRAWS)
def test_a_seed_gives_the_same_examples_and_draws(way):
    got = recording.draws(way)
    for release in (EARLIER, RELEASE):
        assert_close(got, pinned("draws", release)[way])


@pytest.mark.parametrize("kind", recording.STORED)
def test_a_stored_run_resumes_to_the_same_weights(kind, tmp_path):
    got = recording.resume_stored(kind, EARLIER / kind, tmp_path / "run")
    assert (got["step"], got["best_step"], got["counted"]) == (10, 2, list(range(1, 11)))
    assert_close(got, pinned("resumed", EARLIER)[kind])


@pytest.mark.slow
@pytest.mark.newer_jax
@pytest.mark.parametrize("name", stored_runs.RUNS)
def test_a_stored_run_of_each_feature_opens_and_resumes(name, tmp_path):
    got, expected = stored_runs.resume(name, RELEASE, tmp_path), pinned("resumed")[name]
    assert got["opened"] == expected["opened"]
    if name in ("stack_muon", "stack_adafactor", "stack_lamb"):
        return  # They go on layer by layer, as test_migrations.py shows.
    # Compilers round bfloat16 at different points. One step of that run moves a weight by 0.05.
    assert_close(got["resumed"], expected["resumed"], 2**-7 if "bfloat16" in name else 1e-5)


def test_classes_and_functions_that_a_stored_config_names_by_module_still_resolve():
    stored = json.loads((RELEASE / "classes/config.json").read_text())
    assert stored["strategy"]["name"] == "meshfit.strategies.fsdp:Fsdp"
    assert stored["remat"] == ["stored_runs:Block", "meshfit.layers.experts:Experts"]
    assert meshfit.load_config(RELEASE / "classes").model.by_module == stored_runs.BY_MODULE


def test_the_stored_run_of_format_2_opens_and_resumes_without_its_base(tmp_path, monkeypatch):
    if importlib.util.find_spec("huggingface_hub"):  # Nor does the run need that to be installed.
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    run = shutil.copytree(ROOT / "tests/fixtures/format-2", tmp_path / "hub_lora")
    record = json.loads((run / "checkpoints/3/meshfit/metadata").read_text())
    assert record["format_version"] == 2 and "params/lm_head/kernel" in record["frozen"]
    assert_close(stored_runs.open_and_resume("hub_lora", tmp_path), pinned("resumed")["hub_lora"])
