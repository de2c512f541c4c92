"""What a release gives its users, as plain values. It uses public names only.

With a release installed, `python tests/release/recording.py FOLDER` writes that release's fixtures.
The tests beside it compute the same values with today's code.
"""

import contextlib
import inspect
import io
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx

import meshfit
from meshfit.cli.main import main

COMMANDS = ("train", "evaluate", "verify", "plan", "export", "launch", "report")
MODULES = ("data", "metrics", "callbacks", "strategies", "configs")


def parameters(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def names():
    """Each public name, with its parameters if it has any."""
    found = {}
    for module in (meshfit, *(getattr(meshfit, name) for name in MODULES)):
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            is_made_by_users = inspect.isfunction(getattr(thing, "__init__", None))
            # Users are given a Run, and never make one.
            has_signature = inspect.isfunction(thing) or (is_made_by_users and name != "Run")
            found[path] = parameters(thing) if has_signature and name != "Writer" else None
            for member, value in inspect.getmembers(thing) if inspect.isclass(thing) else ():
                if member[0] != "_" and not issubclass(thing, BaseException):
                    is_method = inspect.isfunction(value) or inspect.ismethod(value)
                    found[f"{path}.{member}"] = parameters(value) if is_method else None
    return found


def flags():
    def of(command):
        with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
            main([command, "--help"])
        return sorted(set(re.findall(r"(?m)^  (--[a-z-]+)", out.getvalue())))

    return {command: of(command) for command in COMMANDS}


def config_keys(section=None, prefix=""):
    found = {}
    for key, value in (meshfit.default_config() if section is None else section).items():
        is_section = hasattr(value, "items") and len(value)
        found |= (
            config_keys(value, f"{prefix}{key}.") if is_section else {prefix + key: repr(value)}
        )
    return found


def config_for(workdir, strategy="jit", devices=2, **changes):
    config = meshfit.default_config()
    config.update(workdir=workdir, seed=7, writers=(), batch_size=4)
    config.update(strategy={"name": strategy, "devices": tuple(range(devices))})
    config.update(optimizer={"name": "sgd", "learning_rate": 0.05}, **changes)
    return config


def as_lists(tree):
    leaves = jax.tree.flatten_with_path(tree)[0]
    return {jax.tree_util.keystr(path): np.asarray(x).tolist() for path, x in leaves}


class Drawing(meshfit.Trainer):
    """Logs the examples of each step, and everything that is drawn for them."""

    def make_model(self, rngs):
        noise = nnx.Dict(last=nnx.Variable(jnp.zeros(())), start=nnx.Param(rngs.uniform(())))
        return nnx.Dict(noise=noise, dropout=nnx.Dropout(0.5, rngs=rngs))

    def make_data(self):
        def jitter(example, rng):
            return {**example, "jitter": rng.random()}

        return {"train": meshfit.data.transform({"index": np.arange(10)}, jitter)}

    def loss(self, model, batch, ctx):
        which = jax.nn.one_hot(batch["index"], 10)
        kept = model.dropout(jnp.ones((len(which), 12))) @ 2.0 ** jnp.arange(12)
        drawn = {"seen": 1.0, "jitter": batch["jitter"], "kept": kept}
        drawn["own"] = ctx.rngs.uniform((len(which),))
        sums = {n: meshfit.metrics.Sum((which.T * x).T) for n, x in drawn.items()}
        return {"loss": 0 * model.noise.start * kept, "last": model.noise.last[...], **sums}

    def after_update(self, model, ctx):
        model.noise.last[...] = ctx.rngs.uniform(())


DRAWS = {"jit": ("jit", 1), "pmap": ("pmap", 1), "microbatches": ("fsdp", 2)}


def draws(way):
    lines = []

    class Keep(meshfit.Callback):
        def on_step(self, run):
            lines.append(
                {n: run.metrics["train"][n] for n in ("seen", "jitter", "kept", "own", "last")}
            )

    strategy, microbatches = DRAWS[way]
    trainer = Drawing(config_for(None, strategy, steps=6, log_every=1, microbatches=microbatches))
    trainer.fit([Keep()])
    start = float(trainer.model.noise.start[...])
    return {"steps": lines, "start": start, "evaluation": trainer.evaluate("train")["own"]}


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(nn.Dense(4)(x))
        return nn.Dense(1)(nn.Dropout(0.25, deterministic=not train)(jnp.tanh(x)))


class Stored(meshfit.Trainer):
    def make_model(self, rngs):
        if self.config.model.kind == "linen":
            return meshfit.from_linen(Net(), np.zeros((1, 3), "float32"), rngs=rngs)
        layers = [nnx.Linear(3, 4, rngs=rngs), nnx.BatchNorm(4, momentum=0.5, rngs=rngs), jnp.tanh]
        return nnx.Sequential(*layers, nnx.Dropout(0.25, rngs=rngs), nnx.Linear(4, 1, rngs=rngs))

    def make_data(self):
        x = np.sin(np.arange(66.0) ** 2).reshape(22, 3)
        return {"train": {"x": x[:18]}, "test": {"x": x[18:]}}

    def loss(self, model, batch, ctx):
        error = (model(batch["x"]) - batch["x"][:, :1]) ** 2
        return {"loss": error, "score": -jnp.abs(ctx.step - 2.0)}  # Best at step 2.


class Counting(meshfit.Callback):
    def __init__(self):
        self.steps = []

    def on_step(self, run):
        self.steps.append(run.step)

    def get_state(self):
        return self.steps

    def set_state(self, state):
        self.steps = state


STORED = {"nnx": {"ema_decay": 0.5}, "linen": {}}


def train_stored(kind, workdir, steps):
    options = {"best": "max:test/score", "keep": 1}
    config = config_for(workdir, "fsdp", steps=steps, eval_every=2, log_every=2, **STORED[kind])
    config.update(
        model={"kind": kind}, checkpoint=options, optimizer={"options": {"momentum": 0.9}}
    )
    trainer, counting = Stored(config), Counting()
    trainer.fit([counting, meshfit.callbacks.EarlyStopping("max:test/score", patience=4)])
    state = trainer.state
    arrays = {"params": state.params, "variables": state.variables, "ema": state.ema}
    return {"step": trainer.step, "counted": counting.steps, "arrays": as_lists(arrays)}


def resume_stored(kind, source, workdir):
    """It stops early at step 10, if the patience that was used up is remembered."""
    shutil.copytree(source, workdir)
    result = train_stored(kind, workdir, 50)
    best = Stored.load(workdir, "best")
    return result | {"best_step": best.step, "best": as_lists(best.state.params)}


def record(folder):
    values = {"names": names(), "flags": flags(), "config": config_keys()}
    values["draws"] = {way: draws(way) for way in DRAWS}
    values["resumed"] = {}
    folder.mkdir(parents=True)
    for kind in STORED:
        with tempfile.TemporaryDirectory() as scratch:
            train_stored(kind, Path(scratch, "first"), 6)
            shutil.copytree(Path(scratch, "first"), folder / kind, ignore=lambda *_: [".lock"])
            values["resumed"][kind] = resume_stored(kind, folder / kind, Path(scratch, "second"))
    for part, content in values.items():
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
        (folder / f"{part}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
