"""The models, data and measures that the benchmarks share."""

import contextlib
import dataclasses
import gzip
import io
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

sys.path.append(str(Path(__file__).parent.parent / "examples"))
FASHION = Path(os.environ.get("FASHION_MNIST_DIR", "/usr/share/datasets/fashion-mnist"))
RATE = 1e-3
LLAMA_1B = {
    "model_type": "llama",
    "vocab_size": 32000,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": False,
}


def seconds(train, steps):
    """What `train` takes for so many steps, by its own count if it gives one."""
    began = time.perf_counter()
    counted = train(steps)
    return counted if isinstance(counted, float) else time.perf_counter() - began


def tokens_per_second(train, tokens, steps):
    """For steps of so many `tokens`, once they are compiled."""
    train(4)
    return float(steps * tokens / seconds(train, steps))


def fitting(trainer):
    """`train(steps)` for a meshfit trainer. Each `fit` traces the step anew, as a run does only
    once, so it takes one more step and counts the seconds from there."""
    import meshfit

    class Stopwatch(meshfit.Callback):
        every = None

        def next_step(self, run):
            return self.first if run.step < self.first else None

        def on_step(self, run):
            self.began = time.perf_counter()

    def train(steps):
        watch.first = trainer.config.steps + 1
        trainer.config.steps += 1 + steps
        with contextlib.redirect_stdout(sys.stderr if watch.first == 1 else io.StringIO()):
            trainer.fit(callbacks=[watch])
        return time.perf_counter() - watch.began

    watch = Stopwatch()
    return train


def jax_peak():
    return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")


@dataclasses.dataclass
class Workload:
    model: Callable
    data: Callable
    batch_size: int
    # The peers rebuild the MLPs from their width, and PyTorch the transformers from their sizes.
    width: int | None = None
    sizes: dict | None = None
    # The steps in a call that the hand-written loop is tried with.
    unrolls: tuple[int, ...] = (1, 8, 32)


def losses(model, batch):
    return optax.softmax_cross_entropy_with_integer_labels(model(batch["x"]), batch["y"])


class MLP(nnx.Module):
    def __init__(self, width, rngs):
        self.first = nnx.Linear(784, width, rngs=rngs)
        self.second = nnx.Linear(width, width, rngs=rngs)
        self.head = nnx.Linear(width, 10, rngs=rngs)

    def __call__(self, x):
        return self.head(nnx.relu(self.second(nnx.relu(self.first(x / 255)))))


class ManyArrays(nnx.Module):
    """Residual layers, each of which keeps its weights in a hundred pieces."""

    def __init__(self, rngs, layers=10):
        pieces = 0.01 * rngs.normal((layers, 100, 100))
        self.layers = nnx.List(nnx.List(nnx.Param(row) for row in layer) for layer in pieces)

    def __call__(self, x):
        for rows in self.layers:
            x = x + jnp.tanh(x @ jnp.stack([row[...] for row in rows]))
        return x


def noise(shape, dtype=np.float32, classes=10, count=8192):
    rng = np.random.default_rng(0)
    x = (
        rng.integers(256, size=(count, *shape))
        if dtype == np.uint8
        else rng.random((count, *shape))
    )
    return {"x": x.astype(dtype), "y": rng.integers(classes, size=count, dtype=np.int32)}


def fashion_mnist():
    if not FASHION.exists():
        print(f"{FASHION} is missing, so the pixels are random.", file=sys.stderr)
        return noise((784,), np.uint8, count=60000)
    x, y = (
        np.frombuffer(gzip.decompress((FASHION / name).read_bytes()), np.uint8, offset=header)
        for name, header in [("train-images-idx3-ubyte.gz", 16), ("train-labels-idx1-ubyte.gz", 8)]
    )
    return {"x": x.reshape(-1, 784), "y": y.astype(np.int32)}


def resnet(rngs):
    from resnet import ResNet

    import meshfit

    return meshfit.from_linen(ResNet(16), np.zeros((1, 8, 8, 1), np.float32), rngs=rngs)


def transformer(batch_size, unrolls, **sizes):
    def model(rngs):
        from language_model import Transformer

        return Transformer(**sizes, rngs=rngs)

    def text():
        shape = (8192, sizes["length"] + 1)
        tokens = np.random.default_rng(0).integers(sizes["vocabulary"], size=shape, dtype=np.int32)
        return {"x": tokens[:, :-1].copy(), "y": tokens[:, 1:].copy()}

    return Workload(model, text, batch_size, sizes=sizes, unrolls=unrolls)


WORKLOADS = {
    "mlp32": Workload(lambda rngs: MLP(32, rngs), fashion_mnist, 256, width=32),
    "mlp512": Workload(lambda rngs: MLP(512, rngs), fashion_mnist, 256, width=512),
    "resnet": Workload(resnet, lambda: noise((8, 8, 1)), 64),
    "transformer": transformer(
        32, (1, 8, 32), width=64, heads=4, layers=2, length=64, vocabulary=256
    ),
    "transformer256": transformer(
        8, (1, 4), width=256, heads=4, layers=4, length=256, vocabulary=256
    ),
    "many": Workload(ManyArrays, lambda: noise((100,)), 256, unrolls=(1, 32)),
}
