"""Today's code gives what commit 3fdfa28 gave. Never rewrite the fixtures to make these pass."""

import json

import jax
import numpy as np
import pytest
import recording
from support import ROOT

RELEASE = ROOT / "tests/fixtures/release-3fdfa28"


def pinned(part):
    return json.loads((RELEASE / f"{part}.json").read_text())


def assert_close(got, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5, 1e-5), got, expected)


def test_every_name_takes_the_calls_that_it_took():
    now = recording.names()
    for name, before in pinned("names").items():
        assert name in now
        if before is not None:
            by_place = [p for p in before if "POSITIONAL" in p[1]]
            assert now[name][: len(by_place)] == by_place, name
            added = [p for p in now[name] if p not in before]
            assert all(p in now[name] for p in before), name
            assert all(default is not None for _, _, default in added), name


def test_every_key_keeps_its_default_and_every_flag_stays():
    assert pinned("config").items() <= recording.config_keys().items()
    flags = recording.flags()
    for command, before in pinned("flags").items():
        assert before and set(before) <= set(flags[command])


@pytest.mark.parametrize("way", recording.DRAWS)
def test_a_seed_gives_the_same_examples_and_draws(way):
    assert_close(recording.draws(way), pinned("draws")[way])


@pytest.mark.parametrize("kind", recording.STORED)
def test_a_stored_run_resumes_to_the_same_weights(kind, tmp_path):
    got = recording.resume_stored(kind, RELEASE / kind, tmp_path / "run")
    assert (got["step"], got["best_step"], got["counted"]) == (10, 2, list(range(1, 11)))
    assert_close(got, pinned("resumed")[kind])
