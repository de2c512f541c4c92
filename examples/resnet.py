"""A Linen ResNet with BatchNorm on scikit-learn's digits, with random shifts.

meshfit train --config examples/resnet.py --cpu-devices 4 --config.strategy.name=pmap
"""

import numpy as np
import optax
from flax import linen as nn

import meshfit


class Block(nn.Module):
    width: int
    stride: int

    @nn.compact
    def __call__(self, x, train):
        y = nn.Conv(self.width, (3, 3), self.stride, use_bias=False)(x)
        y = nn.relu(nn.BatchNorm(not train, momentum=0.9)(y))
        y = nn.Conv(self.width, (3, 3), use_bias=False)(y)
        y = nn.BatchNorm(not train, momentum=0.9)(y)
        if x.shape != y.shape:
            x = nn.Conv(self.width, (1, 1), self.stride)(x)
        return nn.relu(x + y)


class ResNet(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x, train):
        x = nn.Conv(self.width, (3, 3))(x)
        x = Block(self.width, 1)(x, train)
        x = Block(2 * self.width, 2)(x, train)
        return nn.Dense(10)(x.mean((1, 2)))


def shift(example, rng):
    top, left = rng.integers(3, size=2)
    padded = np.pad(example["image"], ((1, 1), (1, 1), (0, 0)))
    return {**example, "image": padded[top : top + 8, left : left + 8]}


class Classifier(meshfit.Trainer):
    def make_model(self, rngs):
        example = np.zeros((1, 8, 8, 1), np.float32)
        return meshfit.from_linen(ResNet(self.config.model.width), example, rngs=rngs)

    def make_data(self):
        from sklearn.datasets import load_digits

        digits = load_digits()
        images, labels = digits.images[..., None] / 16, digits.target
        test, train = np.split(np.random.default_rng(0).permutation(len(labels)), [360])
        data = {"image": images[train], "label": labels[train]}
        return {
            "train": meshfit.data.transform(data, shift),
            "test": {"image": images[test], "label": labels[test]},
        }

    def loss(self, model, batch, ctx):
        logits = model(batch["image"])  # meshfit passes `train`.
        return {
            "loss": optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]),
            "accuracy": logits.argmax(-1) == batch["label"],
            "f1": meshfit.metrics.f1(logits.argmax(-1), batch["label"], classes=10),
        }


def get_config():
    config = meshfit.default_config()
    config.trainer = Classifier
    config.workdir = "runs/resnet"
    config.model.width = 16
    config.batch_size = 64
    config.epochs = 20
    config.optimizer.name = "sgd"
    config.optimizer.options.momentum = 0.9
    config.optimizer.learning_rate = 0.1
    config.optimizer.schedule = "cosine"
    config.optimizer.warmup_steps = 20
    config.optimizer.weight_decay = 5e-4
    return config
