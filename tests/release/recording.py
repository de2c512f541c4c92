"""What a release gives its users, as plain values. It uses public names only.

With a release installed, `python tests/release/recording.py FOLDER` writes that release's fixtures.
The tests beside it compute the same values with today's code.
"""

import contextlib
import inspect
import io
import json
import pkgutil
import re
import shutil
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import stored_runs
from flax import linen as nn
from flax import nnx
from stored_runs import as_lists

import meshfit
from meshfit.cli.main import main

COMMANDS = ("train", "evaluate", "predict", "verify", "plan", "export", "launch", "report")
# What the user docs show being called or overridden, by the module or class that has it.
CALLED = {
    "meshfit": "Mean Phase Trainer default_config from_hub from_linen initialize load_config plan "
    "read_weights verify",
    "meshfit.Callback": "between_calls get_state next_step on_end on_start on_step set_state",
    "meshfit.Run": "log metric_names stop train_on",
    "meshfit.Trainer": "after_update evaluate fit load loss make_callbacks make_data make_model "
    "make_optimizer make_phases make_weights make_writers outputs placement predict training "
    "weight_names",
    "meshfit.Writer": "close write",
    "meshfit.callbacks": "EarlyStopping Sample",
    **{f"meshfit.configs.{name}": "get_config" for name in ("fsdp", "jit", "pmap", "zero1")},
    "meshfit.data": "chat from_stream from_tfds from_tokens mix pack pad_to_buckets take transform",
    "meshfit.layers": "Experts Stack attention balance_loss cross_entropy",
    "meshfit.metrics": "Sum auroc confusion_matrix f1 perplexity",
    "meshfit.strategies": "check_strategy register",
    "meshfit.strategies.Strategy": "check compile compiler_options gather layout make_mesh sum "
    "unused_options",
}
# What they show with no signature: users are given these, subclass them, or catch them.
NAMED = {
    "meshfit": "Callback Context Preempted Run RunError UsageError Writer",
    "meshfit.Callback": "every",
    "meshfit.Trainer": "data history model state step",
    "meshfit.strategies": "ArrayInfo Fsdp Jit Pmap Strategy Zero1",
    "meshfit.strategies.Strategy": "axis_name batch_axes supported_widths",
}


def parameters(thing):
    # The metaclass of an NNX module hides its constructor's signature.
    is_module = inspect.isclass(thing) and issubclass(thing, nnx.Module)
    found = list(inspect.signature(thing.__init__ if is_module else thing).parameters.values())
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in found
        if p.name != "self"
    ]


def names():
    """Each documented name, with its parameters if the docs show it being called."""
    found = {}
    for table in (CALLED, NAMED):
        for owner, members in table.items():
            for member in members.split():
                thing = getattr(pkgutil.resolve_name(owner), member)
                found[f"{owner}.{member}"] = parameters(thing) if table is CALLED else None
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


# The stored runs of release 3fdfa28.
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
    values = {"names": names(), "flags": flags(), "config": config_keys(), "resumed": {}}
    values["draws"] = {way: draws(way) for way in DRAWS}
    folder.mkdir(parents=True)
    stored_runs.write_base_model(folder / stored_runs.BASE_MODEL)
    for name in stored_runs.RUNS:
        with contextlib.chdir(folder):
            stored_runs.train(name)
        (folder / name / ".lock").unlink(missing_ok=True)
        for marker in (folder / name).rglob("commit_success.txt"):
            # Orbax writes an absolute path into these, and reads only whether they exist.
            marker.write_text(marker.read_text().replace(f"{folder}/", ""))
        with tempfile.TemporaryDirectory() as scratch:
            values["resumed"][name] = stored_runs.resume(name, folder, scratch)
    for part, content in values.items():
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
        (folder / f"{part}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]).resolve())
