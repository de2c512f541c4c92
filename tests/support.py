"""Small trainers, references and process helpers that the tests share."""

import gc
import json
import os
import re
import shlex
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import meshfit
from meshfit.cli.main import main
from meshfit.planning.compiling import lower_step

ROOT = Path(__file__).parent.parent
PROGRAM = ROOT / "tests" / "programs" / "small.py"
# Fails a test in which the start warns that a model will not learn.
no_false_alarm = pytest.mark.filterwarnings(
    "error:.*(will not learn|never be trained|every row is paired)"
)


def configure(strategy="jit", devices=8, **changes):
    """`a__b=1` sets the key a.b."""
    config = meshfit.default_config()
    config.strategy.name = strategy
    config.strategy.devices = tuple(range(devices)) if isinstance(devices, int) else devices
    config.optimizer.name = "sgd"
    config.optimizer.learning_rate = 1.0
    config.update(steps=1, shuffle=False, eval_every=0, writers=())
    for key, value in changes.items():
        config[key.replace("__", ".")] = value
    return config


def make(config, model, data, loss, **methods):
    """A trainer from plain functions. `data` is the training split, or has one under "train"."""
    splits = data if isinstance(data, dict) and "train" in data else {"train": data}
    methods = {"make_model": model, "make_data": lambda: splits, "loss": loss, **methods}
    members = {name: staticmethod(function) for name, function in methods.items()}
    return type("Made", (meshfit.Trainer,), members)(config)


def fit(*args, **kwargs):
    trainer = make(*args, **kwargs)
    trainer.fit()
    return trainer


def lowered(trainer):
    """One step, as `fit` would compile it."""
    engine = trainer._engine
    return lower_step(engine.program, engine.example(), 1)


def hazards(trainer):
    """What `fit` would warn of."""
    engine = trainer._engine
    return list(engine.analysis.survey(engine.example()).hazards())


def sent(text):
    """(kind, shapes) for each collective of a compiled program that involves another device."""
    kinds = "all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute"
    found = re.findall(rf"= (.*) ({kinds})(?:-start)?\((.*)", text)
    return [(kind, shapes) for shapes, kind, rest in found if "groups={{0},{1}" not in rest]


class Weight(nnx.Module):
    def __init__(self, value=0.0):
        self.w = nnx.Param(jnp.asarray(value))


def zero_weight(rngs):
    return Weight()


def product(model, batch, ctx):
    return model.w * batch["x"]


def w(trainer):
    return np.asarray(trainer.state.params["w"])


class MLP(nnx.Module):
    def __init__(self, rngs, width=32, dropout=0.0, **layer_options):
        self.up = nnx.Linear(16, width, rngs=rngs, **layer_options)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.down = nnx.Linear(width, 8, rngs=rngs, **layer_options)

    def __call__(self, x):
        return self.down(self.dropout(jnp.tanh(self.up(x))))


def regression(count=96, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, 16)).astype(np.float32)
    return {"x": x, "y": np.tanh(x @ rng.normal(size=(16, 8))).astype(np.float32)}


def squared_error(model, batch, ctx):
    return (model(batch["x"]) - batch["y"]) ** 2


def mlp(strategy="jit", devices=8, *, model=MLP, data=None, methods=None, **changes):
    changes = {
        "steps": 6,
        "batch_size": 16,
        "optimizer__learning_rate": 0.1,
        "optimizer__options": {"momentum": 0.9},
        **changes,
    }
    config = configure(strategy, devices, **changes)
    return make(config, model, data or regression(), squared_error, **(methods or {}))


def trained(*args, **kwargs):
    trainer = mlp(*args, **kwargs)
    trainer.fit()
    return trainer


def plain_loop(model, data, loss, batch_size, steps, optimizer=None):
    """Training with no meshfit in it: one device, in order. `loss(model, batch)` is a scalar."""
    optimizer = optimizer or optax.sgd(0.1, momentum=0.9)
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    state = optimizer.init(params)

    @jax.jit
    def step(params, state, batch):
        grads = jax.grad(lambda p: loss(nnx.merge(graph, p, rest, copy=True), batch))(params)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    for i in range(steps):
        rows = np.arange(i * batch_size, (i + 1) * batch_size) % len(data["x"])
        params, state = step(params, state, {name: x[rows] for name, x in data.items()})
    return jax.device_get(nnx.to_pure_dict(params))


def plain_mlp(steps, batch_size=16, data=None, optimizer=None):
    def loss(model, batch):
        return squared_error(model, batch, None).mean()

    return plain_loop(MLP(nnx.Rngs(0)), data or regression(), loss, batch_size, steps, optimizer)


def assert_close(got, expected, tolerance=1e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 0, tolerance), got, expected)


def assert_same(got, expected):
    jax.tree.map(np.testing.assert_array_equal, got, expected)


def live_bytes():
    gc.collect()
    buffers = {
        (shard.device.id, shard.data.unsafe_buffer_pointer()): shard.data.nbytes
        for array in jax.live_arrays()
        if not jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
        for shard in array.addressable_shards
    }
    held = Counter()
    for (device, _), size in buffers.items():
        held[device] += size
    return np.array([held[i] for i in range(8)])


def logged(workdir, split="train"):
    lines = map(json.loads, Path(workdir, "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["split"] == split]


def contents(folder):
    """The bytes of each file under a folder, by its relative path, but for a run's lock."""
    files = (p for p in Path(folder).rglob("*") if p.is_file() and p.name != ".lock")
    return {str(p.relative_to(folder)): p.read_bytes() for p in files}


def saved_steps(workdir):
    return sorted(int(p.name) for p in Path(workdir, "checkpoints").glob("*") if p.name.isdigit())


def stored_state(workdir, step=None):
    """A checkpoint's arrays through plain Orbax, as NumPy."""
    import orbax.checkpoint as ocp

    folder = Path(workdir, "checkpoints", str(step or saved_steps(workdir)[-1]), "state")
    reader = ocp.PyTreeCheckpointer()
    shapes = reader.metadata(folder).item_metadata.tree
    as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), shapes)
    return reader.restore(folder, restore_args=as_numpy)


def command(*words):
    return [sys.executable, "-m", "meshfit", *map(str, words)]


def train_command(workdir, processes=1, devices=2, **changes):
    """Trains tests/programs/small.py."""
    flags = [f"--config.{key.replace('__', '.')}={value}" for key, value in changes.items()]
    train = command("train", "--config", PROGRAM, f"--config.workdir={workdir}", *flags)
    if processes == 1:
        return [*train, "--cpu-devices", str(devices)]
    return command("launch", "--processes", processes, "--cpu-devices", devices, "--", *train)


def run(words, status=0, timeout=240, env=None, **options):
    result = subprocess.run(
        words,
        capture_output=True,
        text=True,
        timeout=timeout,
        env=os.environ | (env or {}),
        **options,
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def blocks(page):
    return re.findall(r"(?ms)^```(python|sh)\n(.*?)^```", page.read_text("utf-8"))


def run_page(page, readme, tmp_path, monkeypatch):
    """Runs a page's code, beside the README's program."""
    (tmp_path / "waves.py").write_text(blocks(readme)[0][1])
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "waves", raising=False)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    names = {"__name__": "__main__"}
    for language, code in blocks(page):
        if language == "python":
            exec(compile(code, page, "exec"), names)
            continue
        for program, *words in map(shlex.split, code.splitlines()):
            with pytest.raises(SystemExit) as exit:
                main(words)
            assert (program, exit.value.code) == ("meshfit", 0)
