"""Examples a second through `fit` with an empty model, over those of PyTorch's `DataLoader` with as
many workers; and the speed of building the token cache, over that of `datasets.map`.

Short rounds alternate in one process, and each figure is the median of the pairs' ratios. Both
sides are timed between two steps of a run that is under way, so neither pays for its start.
"""

import argparse
import contextlib
import io
import itertools
import statistics
import sysconfig
import tempfile
import time
from pathlib import Path

import datasets
import jax.numpy as jnp
import numpy as np
import torch
import transformers
from flax import nnx
from PIL import Image

import meshfit

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
RNG = np.random.default_rng(0)


class Rows:
    def __init__(self, values):
        self.values = values

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return {"x": self.values[index], "label": index % 10}


class Jpegs:
    def __init__(self, folder):
        self.files = [folder / f"{i}.jpg" for i in range(256)]
        for file in self.files:
            coarse = Image.fromarray(RNG.integers(0, 256, (48, 64, 3), np.uint8))
            coarse.resize((500, 375), Image.Resampling.BICUBIC).save(file, quality=90)

    def __len__(self):
        return 100 * len(self.files)

    def __getitem__(self, index):
        left, top, flip = np.random.default_rng(index).integers((150, 75, 2))
        with Image.open(self.files[index % len(self.files)]) as image:
            pixels = np.array(image.resize((224, 224), box=(left, top, left + 350, top + 300)))
        return {"x": pixels[:, ::-1].copy() if flip else pixels, "label": index % 10}


def with_meshfit(source, size, steps, workers, processes):
    class Empty(meshfit.Trainer):
        def make_model(self, rngs):
            return nnx.Dict(w=nnx.Param(jnp.zeros(())))

        def make_data(self):
            return {"train": source}

        def loss(self, model, batch, ctx):
            return model.w * batch["x"].reshape(size, -1)[:, 0] + batch["label"]

    class Clock(meshfit.Callback):
        every = steps // 2

        def on_step(self, run):
            times.append(time.perf_counter())

    config = meshfit.default_config()
    config.update(steps=0, batch_size=size, log_every=steps * 2, strategy={"devices": (0,)})
    config.loader.update(workers=workers, processes=processes)
    trainer, times = Empty(config), []

    def seconds():
        config.steps += 2 * steps  # The last stretch has nothing to read ahead, and is not timed.
        with contextlib.redirect_stdout(io.StringIO()):
            trainer.fit([Clock()])
        return times[-2] - times[-4]

    return seconds


def with_pytorch(source, size, steps, workers):
    loader = torch.utils.data.DataLoader(source, size, True, num_workers=workers, drop_last=True)

    def seconds():
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        for step, _ in enumerate(itertools.islice(batches, steps // 2 + steps + 1)):
            if step == steps // 2:
                began = time.perf_counter()
            ended = time.perf_counter()
        return ended - began

    return seconds


def loading(source, steps, workers=0, processes=False, theirs=None, size=64):
    ours = with_meshfit(source, size, steps, workers, processes)
    return ours, with_pytorch(theirs or source, size, steps, workers), steps * size


def images(folder):
    return loading(Rows(RNG.integers(0, 256, (2048, 224, 224, 3), np.uint8)), 128)


def images_by_256(folder):
    return loading(Rows(RNG.integers(0, 256, (2048, 224, 224, 3), np.uint8)), 32, size=256)


def small(folder):
    return loading(Rows(RNG.random((2**16, 16), np.float32)), 2048)


def table(folder):
    columns = {"x": RNG.integers(0, 50_000, (2**15, 128), np.int32), "label": np.arange(2**15) % 10}
    datasets.Dataset.from_dict(columns).save_to_disk(folder)
    rows = datasets.load_from_disk(folder)
    return loading(rows, 256, theirs=rows.with_format("torch"))


def jpeg_threads(folder):
    return loading(Jpegs(folder), 12, workers=2)


def jpeg_processes(folder):
    return loading(Jpegs(folder), 12, workers=2, processes=True)


def token_cache(folder):
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(file.read_text("utf-8") for file in files)
    texts = [text[start : start + 2000] for start in range(0, len(text), 2000)]
    datasets.Dataset.from_dict({"text": texts}).save_to_disk(folder / "table")
    rows = datasets.load_from_disk(folder / "table")
    tokenizer, names = transformers.AutoTokenizer.from_pretrained(TOKENIZER), itertools.count()

    def timed(build):
        began = time.perf_counter()
        with contextlib.redirect_stderr(io.StringIO()):
            build(str(folder / f"cache-{next(names)}"))
        return time.perf_counter() - began

    def ours(cache):
        meshfit.data.pack(meshfit.data.documents(rows, tokenizer), 1024, split=True, cache=cache)

    def tokenise(batch):
        return tokenizer(batch["text"], return_attention_mask=False)

    def theirs(cache):
        options = {"cache_file_name": f"{cache}.arrow", "new_fingerprint": Path(cache).name}
        rows.map(tokenise, batched=True, remove_columns="text", **options)

    return lambda: timed(ours), lambda: timed(theirs), len(texts)


_ALL = images, images_by_256, small, table, jpeg_threads, jpeg_processes, token_cache
CASES = {case.__name__: case for case in _ALL}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    datasets.disable_progress_bars()
    for name in arguments.cases:
        with tempfile.TemporaryDirectory() as folder:
            ours, theirs, count = CASES[name](Path(folder))
            pairs = [(ours(), theirs()) for _ in range(arguments.rounds)]
        ratios = [b / a for a, b in pairs]
        speeds = [count / statistics.median(side) for side in zip(*pairs, strict=True)]
        print(
            f"{name:15} {statistics.median(ratios):5.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            f"  {speeds[0]:,.0f} against {speeds[1]:,.0f} examples/s"
        )
