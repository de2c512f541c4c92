"""A byte-level mixture of experts on the source of Python's standard library.

It learns the same on one device as with its length, experts and layers all split:

    meshfit train --config examples/mixture_of_experts.py --cpu-devices 8 \\
        --config.strategy.sequence=2 --config.strategy.experts=2 --config.strategy.stages=2
"""

import sysconfig
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from flax import nnx

import meshfit
from meshfit import layers


class Block(nnx.Module):
    def __init__(self, size, rngs):
        self.heads = size.heads
        self.norm1 = nnx.RMSNorm(size.width, rngs=rngs)
        self.qkv = nnx.Linear(size.width, 3 * size.width, use_bias=False, rngs=rngs)
        self.out = nnx.Linear(size.width, size.width, rngs=rngs)
        self.norm2 = nnx.RMSNorm(size.width, rngs=rngs)
        self.experts = layers.Experts(size.width, size.hidden, size.experts, top_k=2, rngs=rngs)

    def __call__(self, x):
        qkv = self.qkv(self.norm1(x)).reshape(*x.shape[:2], self.heads, 3, -1)
        mixed = layers.attention(*jnp.unstack(qkv, axis=-2), causal=True)
        x = x + self.out(mixed.reshape(x.shape))
        return x + self.experts(self.norm2(x))


class Decoder(nnx.Module):
    def __init__(self, size, rngs):
        self.tokens = nnx.Embed(256, size.width, rngs=rngs)
        self.positions = nnx.Param(0.02 * rngs.normal((size.length, size.width)))
        self.blocks = layers.Stack(lambda rngs: Block(size, rngs), size.layers, rngs=rngs)
        self.norm = nnx.RMSNorm(size.width, rngs=rngs)

    def __call__(self, tokens):
        return self.tokens.attend(self.features(tokens))

    def features(self, tokens):
        return self.norm(self.blocks(self.tokens(tokens) + self.positions[: tokens.shape[1]]))


class MixtureOfExperts(meshfit.Trainer):
    def make_model(self, rngs):
        return Decoder(self.config.model, rngs)

    def make_data(self):
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        text = np.frombuffer(b"".join(file.read_bytes() for file in files), np.uint8)
        size = self.config.model.length + 1
        windows = text[: len(text) // size * size].reshape(-1, size).astype(np.int32)
        return {"train": windows[:-256], "test": windows[-256:]}

    def loss(self, model, batch, ctx):
        features = model.features(batch[:, :-1])
        losses = layers.cross_entropy(model.tokens.attend, features, batch[:, 1:])
        return {
            "loss": meshfit.Mean(losses) + 0.01 * layers.balance_loss(model, ctx),
            "perplexity": meshfit.metrics.perplexity(losses),
        }


def get_config():
    config = meshfit.default_config()
    config.trainer = MixtureOfExperts
    config.workdir = "runs/mixture_of_experts"
    config.model = {"width": 64, "hidden": 64, "heads": 4, "experts": 4, "layers": 2, "length": 64}
    config.strategy.name = "fsdp"
    config.batch_size = 32
    config.microbatches = 4
    config.steps = 1000
    config.eval_every = 500
    config.optimizer.name = "adamw"
    config.optimizer.learning_rate = 5e-3
    config.optimizer.schedule = "cosine"
    config.optimizer.warmup_steps = 50
    config.optimizer.weight_decay = 0.1
    config.optimizer.clip_norm = 1.0
    return config
