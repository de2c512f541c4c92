"""Kills a run with SIGKILL at random moments, and compares its end with an unbroken run's.

The run saves every few steps and keeps two checkpoints, so most kills land in a save or a prune.
Processes are forked from this one, which has imported JAX but never used it, to save time.
"""

import argparse
import collections
import json
import multiprocessing
import os
import random
import socket
import tempfile
import time
from pathlib import Path

os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")

import jax
import numpy as np
import orbax.checkpoint  # noqa: F401
from flax import nnx

import meshfit

FORK = multiprocessing.get_context("fork")


class Soaked(meshfit.Trainer):
    def make_model(self, rngs):
        return nnx.Sequential(
            nnx.Linear(16, 256, rngs=rngs),
            nnx.BatchNorm(256, rngs=rngs),
            nnx.Dropout(0.2, rngs=rngs),
            nnx.Linear(256, 4, rngs=rngs),
        )

    def make_data(self):
        x = np.random.default_rng(0).normal(size=(103, 16))
        return {"train": (x, np.sin(x[:, :4]))}

    def loss(self, model, batch, ctx):
        return (model(batch[0]) - batch[1]) ** 2


class Announce(meshfit.Callback):
    """Marks that a first save is under way, so that kills are not all spent on compiling."""

    every = 4

    def __init__(self, started):
        self.started = started

    def on_start(self, run):
        self.first = run.step

    def on_step(self, run):
        if run.step > self.first + self.every:
            self.started.touch()


def host(workdir, steps, place):
    with open(f"{workdir}.log", "a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    jax.config.update("jax_compilation_cache_dir", str(workdir.parent / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    meshfit.initialize(*place)
    config = meshfit.default_config()
    config.update(
        workdir=workdir, steps=steps, batch_size=16, log_every=3, ema_decay=0.9, writers=()
    )
    config.update(strategy={"name": "fsdp"}, checkpoint={"every": 4, "keep": 2})
    config.optimizer.warmup_steps = 50
    Soaked(config).fit([Announce(workdir.with_suffix(".started"))])
    jax.distributed.shutdown()


def start(workdir, steps, processes):
    workdir.with_suffix(".started").unlink(missing_ok=True)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    hosts = [
        FORK.Process(target=host, args=(workdir, steps, (address, processes, i)))
        for i in range(processes)
    ]
    for process in hosts:
        process.start()
    return hosts


def finish(workdir, steps, processes):
    for process in start(workdir, steps, processes):
        process.join()
        assert process.exitcode == 0, Path(f"{workdir}.log").read_text()[-3000:]
    lines = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return [(line["step"], round(line["loss"], 10)) for line in lines]


def kill_once(workdir, processes, rng):
    """Returns what the run was in the middle of."""
    hosts, early = start(workdir, 10**8, processes), rng.random() < 0.1
    deadline = time.monotonic() + 120
    while not (early or workdir.with_suffix(".started").exists()):
        assert all(p.is_alive() for p in hosts) and time.monotonic() < deadline, Path(
            f"{workdir}.log"
        ).read_text()[-3000:]
        time.sleep(0.005)
    time.sleep(rng.uniform(0, 0.8))
    if rng.random() < 0.2:  # A prune takes milliseconds, so chance alone would seldom hit one.
        deadline = time.monotonic() + 2
        while not any(workdir.glob("checkpoints/pruning-*")) and time.monotonic() < deadline:
            pass
    for process in rng.sample(hosts, len(hosts)):
        process.kill()
        process.join()
        time.sleep(rng.uniform(0, 0.02))
    for pattern, what in [("pruning-*", "pruning"), ("*tmp*", "saving")]:
        if any(workdir.glob(f"checkpoints/{pattern}")):
            return what
    return "stepping" if workdir.with_suffix(".started").exists() else "starting"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 2])
    options = parser.parse_args()
    for processes in options.processes:
        with tempfile.TemporaryDirectory() as folder:
            root, rng = Path(folder), random.Random(processes)
            finish(root / "warm", 4, processes)
            moments = collections.Counter(
                kill_once(root / "killed", processes, rng) for _ in range(options.kills)
            )
            saved = [int(p.name) for p in root.glob("killed/checkpoints/*") if p.name.isdigit()]
            steps = max(saved, default=0) + 10
            killed, unbroken = (
                finish(root / name, steps, processes) for name in ("killed", "unbroken")
            )
            assert not any(root.glob("killed/checkpoints/damaged-*")), "a kill damaged a checkpoint"
            assert killed == unbroken, "the logs differ"
            with FORK.Pool(1) as pool:
                assert pool.apply(same_bits, (root, steps)), "the states differ"
            print(
                f"{processes} process(es), {options.kills} kills {dict(moments)}: "
                f"bitwise equal at step {steps}",
                flush=True,
            )


def same_bits(root, steps):
    a, b = (
        jax.tree.leaves(Soaked.load(root / name, steps).state) for name in ("killed", "unbroken")
    )
    return all(
        np.asarray(x).tobytes() == np.asarray(y).tobytes() for x, y in zip(a, b, strict=True)
    )


if __name__ == "__main__":
    main()
