"""A U-Net finds handwriting on photographs, with a Dice loss over the whole batch.

The digits and the photographs are scikit-learn's. The loss is written as for one device.

    meshfit train --config examples/unet.py --cpu-devices 4 --config.microbatches=2
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import meshfit

SIDE = 24


def block(inputs, outputs, rngs):
    conv = nnx.Conv(inputs, outputs, (3, 3), use_bias=False, rngs=rngs)
    return nnx.Sequential(conv, nnx.BatchNorm(outputs, momentum=0.9, rngs=rngs), nnx.gelu)


class UNet(nnx.Module):
    def __init__(self, width, *, rngs):
        self.down = nnx.List([block(3, width, rngs), block(width, 2 * width, rngs)])
        self.middle = block(2 * width, 2 * width, rngs)
        self.up = nnx.List([block(4 * width, width, rngs), block(2 * width, width, rngs)])
        self.head = nnx.Conv(width, 1, (1, 1), rngs=rngs)

    def __call__(self, x):
        skips = []
        for layer in self.down:
            skips.append(x := layer(x))
            x = nnx.avg_pool(x, (2, 2), (2, 2))
        x = self.middle(x)
        for layer in self.up:
            x = layer(jnp.concatenate([x.repeat(2, 1).repeat(2, 2), skips.pop()], -1))
        return self.head(x)[..., 0]


class Segmenter(meshfit.Trainer):
    def make_model(self, rngs):
        return UNet(self.config.model.width, rngs=rngs)

    def make_data(self):
        from sklearn.datasets import load_digits, load_sample_images

        rng, photos = np.random.default_rng(0), load_sample_images().images
        ink = load_digits().images.repeat(3, 1).repeat(3, 2)[..., None] / 16
        corners = rng.integers((len(photos), 400, 600), size=(len(ink), 3))
        paper = np.stack([photos[i][y : y + SIDE, x : x + SIDE] for i, y, x in corners]) / 255
        images = paper + ink * (rng.random((len(ink), 1, 1, 3)) - paper)
        masks = ink[..., 0] > 0.5
        return {
            "train": {"image": images[300:], "mask": masks[300:]},
            "test": {"image": images[:300], "mask": masks[:300]},
        }

    def loss(self, model, batch, ctx):
        guess, truth = jax.nn.sigmoid(model(batch["image"])), batch["mask"]
        return {
            "loss": 1 - 2 * (guess * truth).sum() / (guess.sum() + truth.sum()),
            "f1": meshfit.metrics.f1(guess > 0.5, truth, average="binary"),
        }

    def outputs(self, model, batch, ctx):
        return model(batch["image"]) > 0


def get_config():
    config = meshfit.default_config()
    config.trainer = Segmenter
    config.workdir = "runs/unet"
    config.model.width = 8
    config.batch_size = 32
    config.steps = 300
    config.eval_every = 100
    config.optimizer.learning_rate = 1e-2
    config.optimizer.schedule = "cosine"
    return config
