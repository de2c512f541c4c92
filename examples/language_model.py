"""A byte-level transformer on the source of Python's standard library.

meshfit train --config examples/language_model.py --cpu-devices 8
"""

import sysconfig
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from flax import nnx

import meshfit


class Block(nnx.Module):
    def __init__(self, width, heads, *, rngs):
        self.heads = heads
        self.norm1 = nnx.LayerNorm(width, rngs=rngs)
        self.qkv = nnx.Linear(width, 3 * width, use_bias=False, rngs=rngs)
        self.out = nnx.Linear(width, width, rngs=rngs)
        self.norm2 = nnx.LayerNorm(width, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x):
        qkv = self.qkv(self.norm1(x)).reshape(*x.shape[:2], self.heads, 3, -1)
        mixed = meshfit.layers.attention(*jnp.unstack(qkv, axis=-2), causal=True)
        x = x + self.out(mixed.reshape(x.shape))
        return x + self.down(nnx.gelu(self.up(self.norm2(x))))


class Transformer(nnx.Module):
    def __init__(self, width, heads, layers, length, vocabulary=256, *, rngs):
        self.tokens = nnx.Embed(vocabulary, width, rngs=rngs)
        self.positions = nnx.Param(0.02 * rngs.normal((length, width)))
        self.blocks = nnx.List(Block(width, heads, rngs=rngs) for _ in range(layers))
        self.norm = nnx.LayerNorm(width, rngs=rngs)

    def __call__(self, tokens):
        return self.tokens.attend(self.features(tokens))

    def features(self, tokens):
        x = self.tokens(tokens) + self.positions[: tokens.shape[1]]
        for block in self.blocks:
            x = block(x)
        return self.norm(x)


class LanguageModel(meshfit.Trainer):
    def make_model(self, rngs):
        return Transformer(**self.config.model, rngs=rngs)

    def make_data(self):
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        text = np.frombuffer(b"".join(file.read_bytes() for file in files), np.uint8)
        size = self.config.model.length + 1
        windows = text[: len(text) // size * size].reshape(-1, size).astype(np.int32)
        return {"train": windows[:-256], "test": windows[-256:]}

    def loss(self, model, batch, ctx):
        features = model.features(batch[:, :-1])
        losses = meshfit.layers.cross_entropy(model.tokens.attend, features, batch[:, 1:])
        return {"loss": losses, "perplexity": meshfit.metrics.perplexity(losses)}

    def make_callbacks(self):
        return [meshfit.callbacks.Sample(self.write_code, every=self.config.eval_every or 1000)]

    def write_code(self, model):
        tokens = np.zeros((1, self.config.model.length), np.int32)
        tokens[0, :4] = list(b"def ")
        forward, rng = nnx.jit(Transformer.__call__), np.random.default_rng(0)
        for i in range(4, tokens.shape[1]):
            logits = np.asarray(forward(model, tokens))[0, i - 1]
            tokens[0, i] = np.argmax(logits / 0.7 + rng.gumbel(size=256))
        return {"code": bytes(tokens[0].tolist()).decode(errors="replace")}


def get_config():
    config = meshfit.default_config()
    config.trainer = LanguageModel
    config.workdir = "runs/language_model"
    config.model = {"width": 64, "heads": 4, "layers": 2, "length": 64}
    config.strategy.name = "fsdp"
    # Used once strategy.tensor is above 1.
    config.strategy.rules = (
        ("*/qkv/kernel", (None, "tensor")),
        ("*/up/kernel", (None, "tensor")),
        ("*/out/kernel", ("tensor", None)),
        ("*/down/kernel", ("tensor", None)),
    )
    config.batch_size = 32
    config.steps = 1000
    config.eval_every = 500
    config.optimizer.name = "adamw"
    config.optimizer.learning_rate = 5e-3
    config.optimizer.schedule = "cosine"
    config.optimizer.warmup_steps = 50
    config.optimizer.weight_decay = 0.1
    config.optimizer.clip_norm = 1.0
    return config
