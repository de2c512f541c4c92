import json
import os
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import MLP, assert_same, mlp, run, saved_steps, train_command, trained

import meshfit
from meshfit.checkpoints.checksums import _checksum, _of_each, checksums

# Wide enough that the largest file is array data, not Orbax's own index.
MODEL = {"model": lambda rngs: MLP(rngs, 512), "optimizer__learning_rate": 0.01}
OPTIONS = {"checkpoint__every": 2, **MODEL}


@pytest.fixture
def workdir(tmp_path):
    trained(workdir=tmp_path, steps=4, **OPTIONS)
    return tmp_path


def files(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and p.name != ".lock"}


def data_file(step):
    file = max((step / "state").glob("ocdbt.process_0/d/*"), key=lambda p: p.stat().st_size)
    assert file.stat().st_size > 8000, "so small a file may be an index that no restore reads"
    return file


def flip(file, at):
    content = bytearray(file.read_bytes())
    content[at] ^= 0x04
    file.write_bytes(content)


def truncate(step):
    for file in step.rglob("d/*"):
        os.truncate(file, file.stat().st_size // 2)


def empty(step):
    shutil.rmtree(step)
    step.mkdir()


def flip_position(step):
    record = step / "meshfit/metadata"
    flip(record, record.read_bytes().index(b'"position": ') + 12)


DAMAGE = {
    "truncated": truncate,
    "empty": empty,
    "flipped data": lambda step: flip(data_file(step), data_file(step).stat().st_size // 2),
    "flipped record": flip_position,
    "half pruned": lambda step: shutil.rmtree(step / "state"),
    "no metadata": lambda step: (step / "state/_METADATA").write_text(""),
    "no manifest": lambda step: (step / "state/manifest.ocdbt").unlink(),
}


@pytest.mark.parametrize(
    ("strategy", "kind"),
    [("jit", kind) for kind in DAMAGE] + [("pmap", "truncated"), ("fsdp", "flipped data")],
)
def test_a_damaged_step_is_set_aside_and_the_one_before_used(strategy, kind, tmp_path, capsys):
    trained(strategy, workdir=tmp_path, steps=4, **OPTIONS)
    DAMAGE[kind](tmp_path / "checkpoints/4")
    damaged = sorted(files(tmp_path / "checkpoints/4").values())
    with pytest.warns(UserWarning, match="Checkpoint 4 is damaged.*set aside"):
        resumed = trained(strategy, workdir=tmp_path, **OPTIONS)
    assert "Resuming from step 2" in capsys.readouterr().out
    assert_same(resumed.state, trained(strategy, **MODEL).state)
    assert sorted(files(tmp_path / "checkpoints/damaged-4").values()) == damaged
    assert saved_steps(tmp_path) == [2, 4, 6]


def test_reading_moves_nothing_and_a_later_fit_still_tidies(workdir):
    truncate(workdir / "checkpoints/4")
    trainer = mlp(workdir=workdir, **OPTIONS)
    with pytest.warns(UserWarning, match="Using step 2"):
        assert trainer.step == 2
    assert saved_steps(workdir) == [2, 4]
    with pytest.warns(UserWarning, match="set aside"):
        trainer.fit()
    assert_same(trainer.state, trained(**MODEL).state)


def test_every_step_damaged_is_an_error_every_time(strategy, workdir):
    truncate(workdir / "checkpoints/2")
    empty(workdir / "checkpoints/4")
    before = files(workdir)
    for _ in range(2):
        with pytest.raises(meshfit.RunError, match="Every checkpoint .* is damaged"):
            trained(strategy, workdir=workdir, **MODEL)
    assert files(workdir) == before


@pytest.mark.parametrize(
    ("model", "line"),
    [
        (lambda rngs: MLP(rngs, 64), r"params/up/bias: saved float32\[512\], now float32\[64\]"),
        (
            lambda rngs: MLP(rngs, 512, param_dtype=jnp.bfloat16),
            r"params/up/bias: saved float32.*now bfloat16",
        ),
        (
            lambda rngs: MLP(rngs, 512, use_bias=False),
            r"params/up/bias: saved float32\[512\], now absent",
        ),
    ],
)
def test_a_changed_model_is_an_error_that_lists_the_arrays(strategy, model, line, workdir):
    before = files(workdir)
    with pytest.raises(meshfit.UsageError, match=line):
        trained(strategy, workdir=workdir, model=model)
    assert files(workdir) == before


def test_a_newer_format_is_an_error_and_moves_nothing(workdir):
    record = workdir / "checkpoints/4/meshfit/metadata"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 3}))
    with pytest.raises(meshfit.UsageError, match="format version 3.*Upgrade"):
        trained(workdir=workdir)
    assert saved_steps(workdir) == [2, 4]


# Root reads any file unless it gives up these capabilities.
UNPRIVILEGED = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.geteuid() == 0)


@pytest.mark.slow
def test_a_file_that_may_not_be_read_is_not_damage(tmp_path):
    wide = {"model__width": 512, "optimizer__learning_rate": 0.01}
    run(train_command(tmp_path, steps=4, checkpoint__every=2, **wide))
    data_file(tmp_path / "checkpoints/4").chmod(0)
    result = run([*UNPRIVILEGED, *train_command(tmp_path, **wide)], status=1)
    assert "nothing was moved" in result.stderr and "Traceback" not in result.stderr
    assert saved_steps(tmp_path) == [2, 4]


@pytest.mark.slow
def test_a_read_only_folder_is_refused_before_the_first_step(tmp_path):
    run(train_command(tmp_path, steps=2))
    (tmp_path / "checkpoints").chmod(0o555)
    result = run([*UNPRIVILEGED, *train_command(tmp_path, steps=10**8)], status=2)
    assert "Permission denied" in result.stderr and "Traceback" not in result.stderr
    assert saved_steps(tmp_path) == [2]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "bool"])
def test_checksums_match_numpy_under_any_layout_and_gather_nothing(dtype):
    values = (np.random.default_rng(0).normal(size=(16, 24)) * 3).astype(int).astype(dtype)
    bits = values.astype("f") if dtype == "bool" else values
    words = bits.view(f"uint{8 * bits.itemsize}").astype(np.uint32).ravel()
    weights = (2 * np.arange(words.size, dtype=np.uint32) + 1) * np.uint32(0x9E3779B1)
    expected = int(((words ^ (words >> 16)) * weights).sum(dtype=np.uint32))
    mesh = Mesh(np.reshape(jax.devices(), (4, 2)), ("a", "b"))
    arrays = {
        str(spec): jax.device_put(values, NamedSharding(mesh, spec))
        for spec in (P(), P("a"), P(None, ("a", "b")), P("b", "a"))
    }
    assert set(checksums(arrays)[0].values()) == {expected}
    compiled = _of_each.lower(_checksum, list(arrays.values()), NamedSharding(mesh, P())).compile()
    gathered = re.findall(r"= \w+\[([\d,]*)\]\S* all-gather", compiled.as_text())
    assert gathered and all(np.prod(list(map(int, s.split(",")))) <= 8 for s in gathered)


def test_a_changed_freeze_is_named_with_the_way_to_keep_the_weights(workdir):
    with pytest.raises(meshfit.UsageError, match=r"(?s)freeze: \[\] -> \['up'\].*with init_from"):
        trained(workdir=workdir, freeze=("up",), **MODEL)
