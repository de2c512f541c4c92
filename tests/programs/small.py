"""The trainer that tests run in processes of their own. `config.data` stages their faults."""

import os
import resource
import signal
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import meshfit


class MLP(nnx.Module):
    def __init__(self, rngs, width, dropout):
        self.up = nnx.Linear(16, width, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.down = nnx.Linear(width, 8, rngs=rngs)

    def __call__(self, x):
        return self.down(self.dropout(jnp.tanh(self.up(x))))


class Rows:
    """Notes each index that it is asked for."""

    def __init__(self, arrays, options):
        self.arrays, self.options = arrays, options

    def __len__(self):
        return len(self.arrays["x"])

    def __getitem__(self, index):
        if self.options.reads:
            with open(f"{self.options.reads}.{jax.process_index()}", "a") as file:
                print(index, file=file)
        if jax.process_index() == self.options.slow_host:
            time.sleep(0.02)
        is_first_start = os.environ.get("MESHFIT_ATTEMPT", ".0").endswith(".0")
        if index == self.options.blocked_row and is_first_start:
            time.sleep(600)
        return {name: column[index] for name, column in self.arrays.items()}


class Fault(meshfit.Callback):
    def __init__(self, options):
        self.options = options

    def next_step(self, run):
        return self.options.fault_step if run.step < self.options.fault_step else None

    def on_step(self, run):
        fault = self.options.fault if jax.process_index() == self.options.fault_host else ""
        if fault == "raise":
            raise ValueError(
                "a staged crash, in words that a lost host has too: NCCL, Connection reset"
            )
        if fault == "stop":
            run.stop()
        if fault == "no-space":
            while not any(Path(run.trainer.config.workdir).glob("checkpoints/[0-9]")):
                time.sleep(0.02)  # The first save is still being written.
            sys.dont_write_bytecode = True  # The limit would leave cut-off .pyc files behind.
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        for name in fault.split("+") if fault.startswith("SIG") else ():
            os.kill(os.getpid(), getattr(signal, name))
            time.sleep(0.2)


class Small(meshfit.Trainer):
    def make_model(self, rngs):
        return MLP(rngs, **self.config.model)

    def make_data(self):
        options, rng = self.config.data, np.random.default_rng(0)
        x = rng.normal(size=(options.count, 16)).astype(np.float32)
        arrays = {"x": x, "y": np.tanh(x @ rng.normal(size=(16, 8))).astype(np.float32)}
        watched = options.reads or options.get("blocked_row") or options.slow_host is not None
        return {"train": Rows(arrays, options) if watched else arrays}

    def loss(self, model, batch, ctx):
        return (model(batch["x"]) - batch["y"]) ** 2

    def outputs(self, model, batch, ctx):
        return batch["x"]

    def make_callbacks(self):
        return [Fault(self.config.data)]

    def fit(self, *args, **kwargs):
        try:
            return super().fit(*args, **kwargs)
        except Exception:
            time.sleep(self.config.data.get("cleanup_seconds", 0))
            raise


class Schemes(Small):
    """Two phases, one of which gathers, on a mixture."""

    def make_data(self):
        rows = super().make_data()["train"]
        halves = [meshfit.data.take(rows, np.arange(start, 96, 2)) for start in (0, 1)]
        return {"train": meshfit.data.mix({"even": (halves[0], 2), "odd": (halves[1], 1)})}

    loss = meshfit.Trainer.loss

    def make_phases(self):
        def centred(model, batch, ctx):
            out = model(batch["x"])
            return (out - ctx.gather(out).mean(0) - batch["y"]) ** 2

        return {
            "up": meshfit.Phase(centred, "up"),
            "down": meshfit.Phase(super().loss, "down", every=2),
        }


def get_config():
    config = meshfit.default_config()
    config.trainer = Small
    config.model = {"width": 32, "dropout": 0.0}
    config.data = {"count": 96, "reads": None, "slow_host": None, "blocked_row": None}
    config.data.update(fault="", fault_step=0, fault_host=0, cleanup_seconds=0, name="")
    config.update(steps=6, batch_size=16, shuffle=False, writers=())
    config.optimizer.update(name="sgd", learning_rate=0.1, options={"momentum": 0.9})
    return config
