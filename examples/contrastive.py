"""CLIP's loss and two towers, which learn to match the standard library's functions with their
docstrings. Each pair is told from all 511 others of the batch, though a microbatch has 64.

    meshfit train --config examples/contrastive.py --cpu-devices 4
"""

import ast
import re
import sysconfig
import zlib
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import meshfit

WORDS, LENGTH = 4096, 48


def encode(text):
    """Hashed words, padded with 0."""
    words = list(dict.fromkeys(re.findall("[a-z]{2,}", text.lower())))[:LENGTH]
    ids = [1 + zlib.crc32(word.encode()) % (WORDS - 1) for word in words]
    return ids + [0] * (LENGTH - len(ids))


def pairs():
    for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.FunctionDef) and (text := ast.get_docstring(node)):
                del node.body[0]
                yield encode(text), encode(ast.unparse(node))


class Towers(nnx.Module):
    def __init__(self, width, *, rngs):
        self.words = nnx.Embed(WORDS, width, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.text = nnx.Linear(width, width, rngs=rngs)
        self.code = nnx.Linear(width, width, rngs=rngs)
        self.log_scale = nnx.Param(jnp.log(10.0))

    def embed(self, ids, tower):
        x = self.dropout(jnp.sum(self.words(ids) * (ids > 0)[..., None], 1))
        x = x + 0.1 * tower(nnx.gelu(x))
        return x / jnp.sqrt(jnp.sum(x**2, -1, keepdims=True) + 1e-6)


class Contrastive(meshfit.Trainer):
    def make_model(self, rngs):
        return Towers(self.config.model.width, rngs=rngs)

    def make_data(self):
        rows = np.random.default_rng(0).permutation(list(pairs()))
        return {"train": rows[512:], "test": rows[:512]}

    def loss(self, model, batch, ctx):
        text, code = model.embed(batch[:, 0], model.text), model.embed(batch[:, 1], model.code)
        logits, labels = jnp.exp(model.log_scale[...]) * text @ code.T, jnp.arange(len(batch))
        to_code = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        to_text = optax.softmax_cross_entropy_with_integer_labels(logits.T, labels)
        return {
            "loss": (to_code.mean() + to_text.mean()) / 2,
            "accuracy": logits.argmax(-1) == labels,
        }


def get_config():
    config = meshfit.default_config()
    config.trainer = Contrastive
    config.workdir = "runs/contrastive"
    config.model.width = 64
    config.batch_size = 512
    config.microbatches = 8
    config.steps = 100
    config.log_every = config.eval_every = 20
    config.optimizer.learning_rate = 3e-3
    return config
