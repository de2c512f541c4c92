"""A class-conditional diffusion model of scikit-learn's digits, evaluated with its EMA.

    meshfit train --config examples/diffusion.py --cpu-devices 4

The digits that it draws are in TensorBoard: tensorboard --logdir runs/diffusion
"""

import jax.numpy as jnp
import numpy as np
from flax import nnx

import meshfit


class Denoiser(nnx.Module):
    """Predicts the clean image from a noisy one, the time and the label."""

    def __init__(self, width, *, rngs):
        self.pixels = nnx.Linear(64, width, rngs=rngs)
        self.time = nnx.Linear(16, width, rngs=rngs)
        self.label = nnx.Embed(10, width, rngs=rngs)
        self.hidden = nnx.List(nnx.Linear(width, width, rngs=rngs) for _ in range(2))
        self.out = nnx.Linear(width, 64, rngs=rngs)

    def __call__(self, noisy, time, label):
        waves = jnp.cos(jnp.pi * time[:, None] * jnp.arange(16))
        x = self.pixels(noisy) + self.time(waves) + self.label(label)
        for layer in self.hidden:
            x = x + layer(nnx.silu(x))
        return self.out(nnx.silu(x))


def draw_digits(model, steps=20):
    forward = nnx.jit(Denoiser.__call__)
    x = np.random.default_rng(0).standard_normal((10, 64), np.float32)
    for time in np.linspace(1, 0, steps, endpoint=False, dtype=np.float32):
        clean = np.asarray(forward(model, x, np.full(10, time), np.arange(10)))
        x = x + (clean - x) / (time * steps)
    return {"digits": np.hstack((x.reshape(10, 8, 8) + 1) / 2)}


class Diffusion(meshfit.Trainer):
    def make_model(self, rngs):
        return Denoiser(self.config.model.width, rngs=rngs)

    def make_data(self):
        from sklearn.datasets import load_digits

        digits = load_digits()
        images, labels = digits.data / 8 - 1, digits.target
        return {"train": (images[200:], labels[200:]), "test": (images[:200], labels[:200])}

    def loss(self, model, batch, ctx):
        images, labels = batch
        time = ctx.rngs.uniform((len(images), 1))
        noisy = (1 - time) * images + time * ctx.rngs.normal(images.shape)
        return (model(noisy, time[:, 0], labels) - images) ** 2

    def make_callbacks(self):
        return [meshfit.callbacks.Sample(draw_digits, every=1000)]


def get_config():
    config = meshfit.default_config()
    config.trainer = Diffusion
    config.workdir = "runs/diffusion"
    config.model.width = 128
    config.batch_size = 128
    config.steps = 3000
    config.log_every = 500
    config.ema_decay = 0.99
    config.optimizer.learning_rate = 2e-3
    return config
