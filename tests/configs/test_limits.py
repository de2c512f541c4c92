"""Input past a limit is refused at once, and any other is read or refused in words."""

import contextlib
import json
import sys
import warnings

import pytest
from etils import epath
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import run

import meshfit
from meshfit.checkpoints.lines import parse_lines
from meshfit.checkpoints.record import DamageError, Record, read_record
from meshfit.configs import stored
from meshfit.configs.keys import KEYS
from meshfit.configs.overrides import apply_override

CAPPED = """
import resource, sys
from etils import epath
import meshfit
from meshfit.checkpoints.lines import read_lines
from meshfit.checkpoints.record import read_record
from meshfit.configs.overrides import parse_value

used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**29,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(resource.getrusage(0).ru_utime) + 15,) * 2)
parsers = [
    (meshfit.load_config, "config.json"),
    (read_lines, "metrics.jsonl"),
    (read_record, "1"),
    (meshfit.read_weights, "."),
]
calls = [(f, epath.Path(folder, name)) for folder in sys.argv[1:] for f, name in parsers]
for function, argument in [*calls, (parse_value, "1," * 10**6), (parse_value, "[" * 10**4)]:
    try:
        function(argument)
    except meshfit.UsageError as error:
        print(error)
"""
FILES = ("config.json", "metrics.jsonl", "1/meshfit/metadata", "model.safetensors.index.json")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_huge_and_deep_input_is_refused_under_a_cap_on_memory_and_time(tmp_path):
    for kind in ("huge", "deep"):
        (tmp_path / kind / "1/meshfit").mkdir(parents=True)
        for name in FILES:
            with open(tmp_path / kind / name, "wb") as file:
                file.write(b'{"a": ' * 10**5)
                file.truncate(2**33 if kind == "huge" else None)  # Sparse, so it takes no room.
    lines = run([sys.executable, "-c", CAPPED, tmp_path / "huge", tmp_path / "deep"]).stdout
    limits = ["16 MiB", "64 MiB", "64 MiB", "32 MiB", *["64 levels"] * 4, "64 KiB", "64 levels"]
    for line, limit, name in zip(
        lines.splitlines(), limits, FILES * 2 + ("1,1", "[["), strict=True
    ):
        assert limit in line and name in line, line


def test_what_could_not_be_read_back_is_not_written():
    config = meshfit.default_config()
    config.data.text = "x" * 2**24
    with pytest.raises(meshfit.UsageError, match="limit of 16 MiB. Keep data in files"):
        stored.dump(stored.to_json(config))


fuzzed = settings(max_examples=120, derandomize=True, deadline=None, database=None)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("aé/.[ 0,", max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["step", "types", "name", "a.b", ""]), inner, max_size=3)
    ),
    max_leaves=5,
)
DAMAGE = st.tuples(st.integers(0, 200), st.integers(0, 9), st.binary(max_size=4))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    (path := tmp_path_factory.mktemp("fuzzed") / "meshfit").mkdir()
    return epath.Path(path.parent)


def spliced(content, damage):
    start, length, new = damage
    return content[:start] + new + content[start + length :]


@fuzzed
@given(st.sampled_from(sorted(KEYS)), st.text("01e-.,()[]{}'\":TrueNon\\ \0é", max_size=12))
def test_any_override_is_taken_or_refused_by_name(key, text):
    config = meshfit.default_config()
    try:
        with warnings.catch_warnings(action="ignore"):
            apply_override(config, key, text)
    except meshfit.UsageError as error:
        assert key in str(error)
    else:
        stored.dump(stored.to_json(config))


@fuzzed
@given(key=st.sampled_from([*sorted(KEYS), "data", "strategy", "__meshfit__"]), value=VALUES)
@example(key="data", value={"a.b": None})
def test_any_edit_of_a_saved_config_is_taken_or_refused_in_words(folder, key, value):
    saved = stored.to_json(meshfit.default_config())
    *sections, name = key.split(".")
    (saved[sections[0]] if sections else saved)[name] = value
    (folder / "config.json").write_text(json.dumps(saved))
    with contextlib.suppress(meshfit.UsageError):
        assert "steps" in meshfit.load_config(folder / "config.json")


@fuzzed
@given(damage=DAMAGE, value=VALUES)
def test_damage_to_a_log_costs_only_the_lines_that_it_touches(folder, damage, value):
    middle = spliced(json.dumps({"step": 2, "x": value}).encode(), damage)
    lines = [b'{"step": 1}', middle, json.dumps({"step": value}).encode(), b'{"step": 3}']
    (folder / "metrics.jsonl").write_bytes(b"\n".join(lines))
    records, _ = parse_lines(folder / "metrics.jsonl")
    assert (records[0], records[-1]) == ({"step": 1}, {"step": 3})
    assert all(type(record["step"]) is int for record in records)


@fuzzed
@given(damage=DAMAGE)
def test_a_damaged_record_is_never_taken_for_another(folder, damage):
    record = Record(7, 56, {"seed": 1}, {"Saving": {"step": 3}})
    content = spliced(json.dumps(record.to_json()).encode(), damage)
    (folder / "meshfit/metadata").write_bytes(content)
    with contextlib.suppress(DamageError, meshfit.UsageError):
        assert read_record(folder) == record
