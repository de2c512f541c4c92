"""A small CNN on scikit-learn's handwritten digits.

meshfit train --config examples/digits.py --cpu-devices 8
"""

import numpy as np
import optax
from flax import nnx

import meshfit


class CNN(nnx.Module):
    def __init__(self, width, dropout, *, rngs):
        self.conv1 = nnx.Conv(1, width, (3, 3), rngs=rngs)
        self.conv2 = nnx.Conv(width, 2 * width, (3, 3), strides=2, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.head = nnx.Linear(4 * 4 * 2 * width, 10, rngs=rngs)

    def __call__(self, images):
        x = nnx.relu(self.conv1(images))
        x = nnx.relu(self.conv2(x))
        return self.head(self.dropout(x.reshape(len(x), -1)))


class Digits(meshfit.Trainer):
    def make_model(self, rngs):
        return CNN(self.config.model.width, self.config.model.dropout, rngs=rngs)

    def make_data(self):
        from sklearn.datasets import load_digits

        digits = load_digits()
        images, labels = digits.images[..., None] / 16, digits.target
        test, train = np.split(np.random.default_rng(0).permutation(len(labels)), [360])
        return {
            "train": {"image": images[train], "label": labels[train]},
            "test": {"image": images[test], "label": labels[test]},
        }

    def loss(self, model, batch, ctx):
        logits = model(batch["image"])
        return {
            "loss": optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]),
            "accuracy": logits.argmax(-1) == batch["label"],
        }

    def outputs(self, model, batch, ctx):
        return model(batch["image"]).argmax(-1)


def get_config():
    config = meshfit.default_config()
    config.trainer = Digits
    config.workdir = "runs/digits"
    config.model.width = 16
    config.model.dropout = 0.2
    config.batch_size = 64
    config.steps = 600
    config.eval_every = 200
    config.optimizer.learning_rate = 5e-3
    config.optimizer.schedule = "cosine"
    return config


if __name__ == "__main__":
    Digits(get_config()).fit()
