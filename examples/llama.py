"""Llama-shaped models to plan for: 6.7 billion parameters, Llama 3 8B at 131,072 tokens, and
Mixtral 8x7B.

    meshfit plan --config examples/llama.py --topology h100:1x8
    meshfit plan --config examples/llama.py:long --topology h100:1x8
    meshfit plan --config examples/llama.py:mixtral --topology h100:2x8

To train one, set data.tokens to a file of uint16 tokens.
"""

import jax.numpy as jnp
import numpy as np
from flax import nnx

import meshfit


def linear(inputs, outputs, axes, rngs):
    """Split by rows, which a GPU gathers with no transpose, until strategy.tensor is above 1."""
    init = nnx.with_partitioning(nnx.initializers.normal(0.02), axes)
    return nnx.Linear(inputs, outputs, use_bias=False, kernel_init=init, rngs=rngs)


def rotate(x, base):
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * base ** (-jnp.arange(half) / half)
    a, b, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


class Block(nnx.Module):
    def __init__(self, size, rngs):
        self.depth, self.base = size.width // size.heads, size.rotary_base
        keys = self.depth * (size.key_heads or size.heads)
        self.norm1 = nnx.RMSNorm(size.width, rngs=rngs)
        self.q = linear(size.width, size.width, ("fsdp", "tensor"), rngs)
        self.k = linear(size.width, keys, ("fsdp", "tensor"), rngs)
        self.v = linear(size.width, keys, ("fsdp", "tensor"), rngs)
        self.out = linear(size.width, size.width, ("tensor", None), rngs)
        self.norm2 = nnx.RMSNorm(size.width, rngs=rngs)
        if size.experts:
            self.experts = meshfit.layers.Experts(
                size.width, size.hidden, size.experts, 2, rngs=rngs
            )
        else:
            self.experts = None
            self.gate = linear(size.width, size.hidden, ("fsdp", "tensor"), rngs)
            self.up = linear(size.width, size.hidden, ("fsdp", "tensor"), rngs)
            self.down = linear(size.hidden, size.width, ("tensor", None), rngs)

    def __call__(self, x):
        h = self.norm1(x)
        q, k, v = (f(h).reshape(*x.shape[:2], -1, self.depth) for f in (self.q, self.k, self.v))
        mixed = meshfit.layers.attention(rotate(q, self.base), rotate(k, self.base), v, causal=True)
        x = x + self.out(mixed.reshape(x.shape))
        h = self.norm2(x)
        if self.experts:
            return x + self.experts(h)
        return x + self.down(nnx.silu(self.gate(h)) * self.up(h))


class Llama(nnx.Module):
    def __init__(self, size, dtype, rngs):
        self.dtype = dtype
        self.embed = nnx.Embed(size.vocabulary, size.width, rngs=rngs)
        self.blocks = meshfit.layers.Stack(lambda rngs: Block(size, rngs), size.layers, rngs=rngs)
        self.norm = nnx.RMSNorm(size.width, rngs=rngs)
        self.head = linear(size.width, size.vocabulary, ("fsdp", "tensor"), rngs)

    def __call__(self, tokens):
        return self.head(self.features(tokens))

    def features(self, tokens):
        return self.norm(self.blocks(self.embed(tokens).astype(self.dtype)))


class Pretraining(meshfit.Trainer):
    def make_model(self, rngs):
        return Llama(self.config.model, self.config.precision, rngs)

    def make_data(self):
        options = self.config.data
        if options.tokens:
            return {
                "train": meshfit.data.from_tokens(options.tokens, options.length, dtype="uint16")
            }
        zeros = np.zeros((1, options.length), np.int32)  # Planning needs only the shapes.
        return {"train": {"inputs": zeros, "targets": zeros}}

    def loss(self, model, batch, ctx):
        features = model.features(batch["inputs"])
        losses = meshfit.layers.cross_entropy(model.head, features, batch["targets"])
        if self.config.model.experts:
            return meshfit.Mean(losses) + 0.02 * meshfit.layers.balance_loss(model, ctx)
        return losses


VARIANTS = {
    "7b": {},
    "long": {
        "model": {"vocabulary": 128256, "hidden": 14336, "key_heads": 8, "rotary_base": 500_000},
        "data": {"length": 131072},
        "batch_size": 1,
        "strategy": {"sequence": 8},
    },
    "mixtral": {
        "model": {"hidden": 14336, "key_heads": 8, "rotary_base": 1_000_000, "experts": 8},
        "data": {"length": 4096},
        "strategy": {"experts": 8},
    },
}


def get_config(variant="7b"):
    if variant not in VARIANTS:
        raise meshfit.UsageError(f"llama.py has no variant {variant!r}. Use {', '.join(VARIANTS)}.")
    config = meshfit.default_config()
    config.trainer = Pretraining
    config.model = {"vocabulary": 32000, "width": 4096, "hidden": 11008, "heads": 32, "layers": 32}
    config.model.update(key_heads=None, rotary_base=10_000, experts=None)
    config.data = {"tokens": None, "length": 2048}
    config.batch_size = 16
    config.strategy.name = "fsdp"
    config.precision = "bfloat16"
    config.remat = (Block,)
    config.optimizer.name = "adamw"
    config.optimizer.learning_rate = 3e-4
    config.optimizer.weight_decay = 0.1
    config.optimizer.clip_norm = 1.0
    config.update(VARIANTS[variant])
    return config
