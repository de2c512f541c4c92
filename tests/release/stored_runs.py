"""The programs behind the stored runs of release 3d3b5d3, one for each feature that adds state.

Those runs' configs name this module and its classes, so none of them can be renamed.
"""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy
from flax import nnx

import meshfit
from meshfit import layers, strategies
from meshfit.checkpoints import frozen

SAVED_STEP, LAST_STEP = 3, 7
# Paths are relative, so that a stored run holds none of the machine that wrote it.
BASE_MODEL = "tiny_llama"


def rows(count, phase=0.0):
    x = np.sin(np.arange(4.0 * count) ** 2 + phase).reshape(count, 4)
    return {"x": x, "y": np.cos(3 * x[:, ::-1])}


class Block(nnx.Module):
    def __init__(self, rngs, dtype=jnp.float32):
        self.up = nnx.Linear(4, 6, param_dtype=dtype, rngs=rngs)
        self.down = nnx.Linear(6, 4, param_dtype=dtype, rngs=rngs)

    def __call__(self, x):
        return x + self.down(jnp.tanh(self.up(x)))


class Regression(meshfit.Trainer):
    def make_model(self, rngs):
        return Block(rngs, self.config.model.get("dtype", "float32"))

    def make_data(self):
        return {"train": rows(18)}

    def loss(self, model, batch, ctx):
        return (model(batch["x"]) - batch["y"]) ** 2


class Phased(Regression):
    loss = meshfit.Trainer.loss

    def make_phases(self):
        error = super().loss
        return {
            "head": meshfit.Phase(error, trains=("down",), optimizer=optax.adam(0.05)),
            "body": meshfit.Phase(error, trains=("up",), every=2),
        }


class Mixed(Regression):
    def make_data(self):
        return {"train": meshfit.data.mix({"web": (rows(7), 0.7), "code": (rows(5, 1.0), 0.3)})}


class Stacked(Regression):
    def make_model(self, rngs):
        return layers.Stack(Block, 3, rngs=rngs)


class Routed(Regression):
    def make_model(self, rngs):
        return nnx.Sequential(Block(rngs), layers.Experts(4, 2, count=2, top_k=2, rngs=rngs))


class Published(meshfit.Trainer):
    def make_model(self, rngs):
        return meshfit.from_hub(self.config.model.name, rngs=rngs)

    def make_data(self):
        tokens = (np.arange(60) ** 2 % 11).reshape(10, 6)
        return {"train": {"inputs": tokens[:, :-1], "targets": tokens[:, 1:]}}

    def loss(self, model, batch, ctx):
        return model.losses(batch)


MOMENTUM = {"name": "sgd", "learning_rate": 0.1, "options": {"momentum": 0.9}}
ADAM = {"name": "adam", "learning_rate": 0.05}
GROUPS = (
    ("up/kernel", {"start": 5}),  # After the stored step, and before the last.
    ("up/bias", {"start": 2}),
    ("down", {"learning_rate_scale": 0.5, "weight_decay": 0.1}),
)
FACTORED = {"name": "adafactor", "options": {"min_dim_size_to_factor": 2}}
BY_MODULE = (strategies.Jit, strategies.Pmap, strategies.Zero1, layers.Stack, layers.attention)
RUNS = {
    "phases": (Phased, {}),
    "lora": (Regression, {"lora": {"rank": 2, "alpha": 4, "train": ("down/bias",)}}),
    "groups": (Regression, {"optimizer": ADAM | {"groups": GROUPS}}),
    "mixture": (Mixed, {}),
    "stack": (Stacked, {"ema_decay": 0.5}),
    "classes": (
        Routed,
        {
            "strategy": {"name": strategies.Fsdp},
            "remat": (Block, layers.Experts),
            "model": {"by_module": BY_MODULE},
        },
    ),
    "stack_muon": (Stacked, {"optimizer": ADAM | {"name": "muon"}}),
    "stack_adafactor": (Stacked, {"optimizer": ADAM | FACTORED}),
    "stack_lamb": (Stacked, {"optimizer": ADAM | {"name": "lamb"}}),
    "bfloat16_adam": (Regression, {"optimizer": ADAM, "model": {"dtype": "bfloat16"}}),
    "hub_lora": (Published, {"lora": {"rank": 1}, "model": {"name": BASE_MODEL}}),
}


def write_base_model(folder):
    """A Llama of two layers with random weights, as a folder for `from_hub`."""
    layer = {"input_layernorm": (4,), "post_attention_layernorm": (4,)}
    layer |= {f"self_attn.{n}_proj": (4 if n in "qo" else 2, 4) for n in "qkvo"}
    layer |= {"mlp.gate_proj": (6, 4), "mlp.up_proj": (6, 4), "mlp.down_proj": (4, 6)}
    shapes = {f"model.layers.{i}.{n}": shape for i in range(2) for n, shape in layer.items()}
    shapes |= {"model.embed_tokens": (11, 4), "model.norm": (4,), "lm_head": (11, 4)}
    rng = np.random.default_rng(0)
    weights = {f"{n}.weight": rng.normal(0, 0.6, s).astype("float32") for n, s in shapes.items()}
    sizes = {"vocab_size": 11, "hidden_size": 4, "intermediate_size": 6, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **sizes}))
    safetensors.numpy.save_file(weights, folder / "model.safetensors")


def train(name):
    """Writes the run called `name` into the current folder, which has the base model."""
    trainer, changes = RUNS[name]
    config = meshfit.default_config()
    config.update(trainer=f"stored_runs:{trainer.__name__}", workdir=name, seed=7, writers=())
    config.update(steps=SAVED_STEP, batch_size=4, log_every=2, eval_every=0)
    config.update(strategy={"devices": (0, 1)}, optimizer=changes.get("optimizer", MOMENTUM))
    config.update(changes)
    trainer(config).fit()


def as_lists(tree):
    leaves = jax.tree.flatten_with_path(tree)[0]
    return {jax.tree_util.keystr(path): np.asarray(x).tolist() for path, x in leaves}


def weights(trainer):
    return as_lists({"params": trainer.state.params, "ema": trainer.state.ema})


def resume(name, fixtures, scratch):
    """Opens a copy of a stored run, and then trains it on by its own `config.json`."""
    for folder in (name, BASE_MODEL):
        shutil.copytree(fixtures / folder, Path(scratch, folder))
    return open_and_resume(name, scratch)


def open_and_resume(name, scratch):
    with contextlib.chdir(scratch):
        loaded = meshfit.Trainer.load(name)
        opened = {"step": loaded.step, "weights": weights(loaded)}
        config = meshfit.load_config(name)
        config.steps = LAST_STEP
        trainer = RUNS[name][0](config)
        trainer.fit()
        kept = ("step", "loss", "head_loss", "body_loss", "epochs/web", "epochs/code")
        log = [{key: line[key] for key in kept if key in line} for line in trainer.history]
        return {"opened": opened, "resumed": {"log": log, "weights": weights(trainer)}}


def record_format_2(out):
    """`hub_lora` again, from a stand-in for the Hub's cache, whose names hold no local path."""
    frozen.LEAST_BYTES = 0
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_CACHE=f"{scratch}/cache")
        repository = Path(f"cache/models--{BASE_MODEL}")
        for folder in ("refs", "snapshots"):
            (repository / folder).mkdir(parents=True)
        (repository / "refs/main").write_text("a" * 40)
        write_base_model(repository / "snapshots" / ("a" * 40))
        train("hub_lora")
        for file in Path("hub_lora").rglob("commit_success.txt"):
            file.write_text(file.read_text().replace(f"{scratch}/", ""))
        shutil.copytree("hub_lora", out, ignore=shutil.ignore_patterns(".lock"))


if __name__ == "__main__":
    record_format_2(Path(sys.argv[1]).resolve())
