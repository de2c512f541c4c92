"""A Llama-shaped model of 6.7 billion parameters, to plan for.

    meshfit plan --config examples/llama.py --topology h100:1x8

To train it, set data.tokens to a file of uint16 tokens.
"""

import jax.numpy as jnp
import numpy as np
from flax import nnx

import meshfit


def linear(inputs, outputs, axes, rngs):
    """Split by rows, which a GPU gathers with no transpose, until strategy.tensor is above 1."""
    init = nnx.with_partitioning(nnx.initializers.normal(0.02), axes)
    return nnx.Linear(inputs, outputs, use_bias=False, kernel_init=init, rngs=rngs)


def rotate(x):
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 10_000 ** (-jnp.arange(half) / half)
    a, b, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


class Block(nnx.Module):
    def __init__(self, size, rngs):
        self.heads = size.heads
        self.norm1 = nnx.RMSNorm(size.width, rngs=rngs)
        self.q = linear(size.width, size.width, ("fsdp", "tensor"), rngs)
        self.k = linear(size.width, size.width, ("fsdp", "tensor"), rngs)
        self.v = linear(size.width, size.width, ("fsdp", "tensor"), rngs)
        self.out = linear(size.width, size.width, ("tensor", None), rngs)
        self.norm2 = nnx.RMSNorm(size.width, rngs=rngs)
        self.gate = linear(size.width, size.hidden, ("fsdp", "tensor"), rngs)
        self.up = linear(size.width, size.hidden, ("fsdp", "tensor"), rngs)
        self.down = linear(size.hidden, size.width, ("tensor", None), rngs)

    def __call__(self, x):
        h = self.norm1(x)
        q, k, v = (f(h).reshape(*x.shape[:2], self.heads, -1) for f in (self.q, self.k, self.v))
        mixed = meshfit.layers.attention(rotate(q), rotate(k), v, causal=True)
        x = x + self.out(mixed.reshape(x.shape))
        h = self.norm2(x)
        return x + self.down(nnx.silu(self.gate(h)) * self.up(h))


class Llama(nnx.Module):
    def __init__(self, size, dtype, rngs):
        self.dtype = dtype
        self.embed = nnx.Embed(size.vocabulary, size.width, rngs=rngs)
        # One stacked block under a scan compiles once, however many layers there are.
        make = nnx.vmap(lambda r: Block(size, r), transform_metadata={nnx.PARTITION_NAME: None})
        self.blocks = make(rngs.split(size.layers))
        self.norm = nnx.RMSNorm(size.width, rngs=rngs)
        self.head = linear(size.width, size.vocabulary, ("fsdp", "tensor"), rngs)

    def __call__(self, tokens):
        return self.head(self.features(tokens))

    def features(self, tokens):
        @nnx.scan(out_axes=nnx.Carry, transform_metadata={nnx.PARTITION_NAME: None})
        def layers(x, block):
            return block(x)

        x = layers(self.embed(tokens).astype(self.dtype), self.blocks)
        return self.norm(x)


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
        return meshfit.layers.cross_entropy(model.head, features, batch["targets"])


def get_config():
    config = meshfit.default_config()
    config.trainer = Pretraining
    config.model = {"vocabulary": 32000, "width": 4096, "hidden": 11008, "heads": 32, "layers": 32}
    config.data = {"tokens": None, "length": 2048}
    config.batch_size = 16
    config.strategy.name = "fsdp"
    config.precision = "bfloat16"
    config.remat = (Block,)
    config.optimizer.name = "adamw"
    config.optimizer.learning_rate = 3e-4
    config.optimizer.weight_decay = 0.1
    config.optimizer.clip_norm = 1.0
    return config
