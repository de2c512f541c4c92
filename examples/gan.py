"""A Wasserstein GAN with a gradient penalty, on scikit-learn's digits: two losses in one step.

    meshfit train --config examples/gan.py --cpu-devices 4

The digits that it draws are in TensorBoard: tensorboard --logdir runs/gan
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import meshfit

NOISE = 16


def mlp(inputs, width, outputs, rngs):
    return nnx.Sequential(
        nnx.Linear(inputs, width, rngs=rngs),
        nnx.leaky_relu,
        nnx.Linear(width, width, rngs=rngs),
        nnx.leaky_relu,
        nnx.Linear(width, outputs, rngs=rngs),
    )


class Pair(nnx.Module):
    def __init__(self, width, *, rngs):
        self.generator = mlp(NOISE, width, 64, rngs)
        self.critic = mlp(64, width, 1, rngs)

    def draw(self, noise):
        return jnp.tanh(self.generator(noise))


def draw_digits(model):
    images = model.draw(np.random.default_rng(0).standard_normal((16, NOISE), np.float32))
    return {"digits": np.hstack((np.reshape(images, (16, 8, 8)) + 1) / 2)}


class Gan(meshfit.Trainer):
    def make_model(self, rngs):
        return Pair(self.config.model.width, rngs=rngs)

    def make_data(self):
        from sklearn.datasets import load_digits

        return {"train": load_digits().data / 8 - 1}

    def make_phases(self):
        return {
            "critic": meshfit.Phase(self.critic_loss, trains=("critic",)),
            "generator": meshfit.Phase(self.generator_loss, trains=("generator",), every=5),
        }

    def critic_loss(self, model, real, ctx):
        fake = model.draw(ctx.rngs.normal((len(real), NOISE)))
        between = fake + ctx.rngs.uniform((len(real), 1)) * (real - fake)
        slopes = jax.grad(lambda x: model.critic(x).sum())(between)
        penalty = (jnp.sqrt(jnp.sum(slopes**2, -1, keepdims=True) + 1e-12) - 1) ** 2
        distance = model.critic(real) - model.critic(fake)
        return {"loss": 10 * penalty - distance, "distance": distance}

    def generator_loss(self, model, real, ctx):
        return -model.critic(model.draw(ctx.rngs.normal((len(real), NOISE))))

    def make_callbacks(self):
        return [meshfit.callbacks.Sample(draw_digits, every=1000)]


def get_config():
    config = meshfit.default_config()
    config.trainer = Gan
    config.workdir = "runs/gan"
    config.model.width = 128
    config.batch_size = 64
    config.steps = 10_000
    config.log_every = 500
    config.optimizer.update(name="adam", learning_rate=1e-3, options={"b1": 0.5, "b2": 0.9})
    return config
