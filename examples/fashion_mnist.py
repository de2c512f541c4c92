"""A CNN on Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), read through TFDS.

    meshfit train --config examples/fashion_mnist.py

The first run downloads and prepares the dataset, which needs the `tfds-prepare` extra. To work
offline and without TensorFlow, install Debian's dataset-fashion-mnist and add

    --config.data.idx_dir=/usr/share/datasets/fashion-mnist
"""

import gzip
from pathlib import Path

import numpy as np
import optax
from flax import nnx

import meshfit


class CNN(nnx.Module):
    def __init__(self, width, *, rngs):
        self.conv1 = nnx.Conv(1, width, (4, 4), strides=2, rngs=rngs)
        self.conv2 = nnx.Conv(width, 2 * width, (3, 3), strides=2, rngs=rngs)
        self.hidden = nnx.Linear(7 * 7 * 2 * width, 256, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.head = nnx.Linear(256, 10, rngs=rngs)

    def __call__(self, images):
        x = nnx.relu(self.conv1(images / 127.5 - 1))
        x = nnx.relu(self.conv2(x)).reshape(len(x), -1)
        return self.head(self.dropout(nnx.relu(self.hidden(x))))


def register_idx_dataset(folder):
    """Defines a TFDS dataset from the original IDX files, and returns its name."""
    import tensorflow_datasets as tfds

    def read(name, header):
        content = gzip.decompress(Path(folder, f"{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    class FashionMnistIdx(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            image = tfds.features.Tensor(shape=(28, 28, 1), dtype=np.uint8, encoding="bytes")
            features = {"image": image, "label": tfds.features.ClassLabel(num_classes=10)}
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, dl_manager):
            return {
                "train": self._generate_examples("train"),
                "test": self._generate_examples("t10k"),
            }

        def _generate_examples(self, part):
            images = read(f"{part}-images-idx3", 16).reshape(-1, 28, 28, 1)
            for i, label in enumerate(read(f"{part}-labels-idx1", 8)):
                yield i, {"image": images[i], "label": int(label)}

    return FashionMnistIdx.name


class FashionMnist(meshfit.Trainer):
    def make_model(self, rngs):
        return CNN(self.config.model.width, rngs=rngs)

    def make_data(self):
        options = self.config.data
        name = register_idx_dataset(options.idx_dir) if options.idx_dir else "fashion_mnist"
        return {
            split: meshfit.data.from_tfds(name, split, data_dir=options.dir)
            for split in ("train", "test")
        }

    def loss(self, model, batch, ctx):
        logits = model(batch["image"])
        return {
            "loss": optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]),
            "accuracy": logits.argmax(-1) == batch["label"],
        }


def get_config():
    config = meshfit.default_config()
    config.trainer = FashionMnist
    config.workdir = "runs/fashion_mnist"
    config.data.dir = None  # TFDS's default, ~/tensorflow_datasets.
    config.data.idx_dir = None
    config.model.width = 32
    config.batch_size = 128
    config.epochs = 5
    config.log_every = 500
    config.optimizer.learning_rate = 2e-3
    config.optimizer.schedule = "cosine"
    return config
