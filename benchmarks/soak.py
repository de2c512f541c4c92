"""Kills the processes of an FSDP run at random moments, leaves `meshfit launch --restarts` to start
it again, and compares its end with an unbroken run's.

The run saves every few steps and keeps two checkpoints, so many kills land in a save or a prune.
"""

import argparse
import collections
import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ.update(JAX_PLATFORMS="cpu", JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")

import emulator
import jax
import numpy as np
from flax import nnx

import meshfit
from meshfit.store import absolute, store_of

PROCESSES, SAVE_EVERY = 2, 4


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


class Notes(meshfit.Callback):
    """Says when this start has a checkpoint of its own, and stops once the kills are over."""

    def __init__(self, folder, attempt):
        self.saved, self.enough = folder / f"saved-{attempt}", folder / "enough"

    def on_start(self, run):
        self.first = run.step

    def on_step(self, run):
        if run.step > self.first + 2 * SAVE_EVERY:  # A save waits for the one before.
            self.saved.touch()
            if self.enough.exists():
                run.stop()


def host(workdir, steps, folder):
    attempt = os.environ["MESHFIT_ATTEMPT"].partition(".")[2]
    Path(folder, f"pid-{attempt}-{os.getpid()}").touch()
    config = meshfit.default_config()
    config.update(workdir=workdir, steps=int(steps), batch_size=16, log_every=1, ema_decay=0.9)
    config.update(strategy={"name": "fsdp"}, checkpoint={"every": SAVE_EVERY, "keep": 2})
    config.update(optimizer={"warmup_steps": 50}, writers=())
    Soaked(config).fit([Notes(Path(folder), attempt)])


@contextlib.contextmanager
def launched(workdir, steps, restarts):
    """Gives a function that waits for files of the job's. On leaving, it must end well."""
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryFile("a+") as log:
        launch = f"-m meshfit launch --processes {PROCESSES} --cpu-devices 2 --restarts {restarts}"
        program = [sys.executable, __file__, "--host", str(workdir), str(steps), name]
        job = subprocess.Popen(
            [sys.executable, *launch.split(), "--", *program], stdout=log, stderr=log
        )

        def files(pattern, count=1):
            deadline = time.monotonic() + 300
            while len(found := list(Path(name).glob(pattern))) < count:
                assert job.poll() is None and time.monotonic() < deadline, "the job did not go on"
                time.sleep(0.005)
            return found

        try:
            yield files, Path(name, "enough")
            assert job.wait(3600) == 0, "the job failed"
        except BaseException:
            log.seek(0)
            print(log.read()[-6000:])
            raise
        finally:
            job.kill()


def kill_once(files, attempt, checkpoints, rng):
    """Returns what the run was in the middle of."""
    pids = [int(x.name.rpartition("-")[2]) for x in files(f"pid-{attempt}-*", PROCESSES)]
    # The launcher gives up on a job that saves nothing in three starts.
    is_early = attempt % 2 and rng.random() < 0.3
    if not is_early:
        files(f"saved-{attempt}")
    time.sleep(rng.uniform(0, 3 if is_early else 1.5))
    store, deadline = store_of(checkpoints), time.monotonic() + 2 * (rng.random() < 0.2)
    # A prune takes milliseconds, so chance alone would seldom hit one.
    while time.monotonic() < deadline and busy_with(store, checkpoints) != "pruning":
        pass
    for pid in rng.sample(pids, rng.choice([1, PROCESSES])):
        os.kill(pid, signal.SIGKILL)
    return "starting" if is_early else busy_with(store, checkpoints)


def busy_with(store, checkpoints):
    names = store.names(checkpoints)
    steps = sorted(int(name) for name in names if name.isdigit())
    unfinished = [step for step in steps if store.is_unfinished(checkpoints / str(step))]
    if any("pruning" in name for name in names) or set(unfinished) & set(steps[:-1]):
        return "pruning"
    return "saving" if unfinished or any("tmp" in name for name in names) else "stepping"


def outcome(workdir):
    trainer = Soaked.load(workdir)
    state = [np.asarray(x).tobytes() for x in jax.tree.leaves(trainer.state)]
    return trainer.step, state, [(line["step"], line["loss"]) for line in trainer.history]


def soak(root, kills):
    killed, unbroken = (absolute(f"{root}/{name}") for name in ("killed", "unbroken"))
    rng, checkpoints = random.Random(0), killed / "checkpoints"
    with launched(killed, 10**8, kills) as (files, enough):
        moments = collections.Counter(kill_once(files, n, checkpoints, rng) for n in range(kills))
        enough.touch()
    step, state, log = outcome(killed)
    with launched(unbroken, step, 0):
        pass
    assert not any("damaged" in x for x in store_of(killed).names(checkpoints)), "a kill did damage"
    assert [n for n, _ in log] == list(range(1, step + 1)), "the log misses or repeats a step"
    assert (step, state, log) == outcome(unbroken), "the runs differ"
    return f"{kills} kills {dict(moments)}: bitwise equal at step {step}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--stores", nargs="+", choices=["disk", "bucket"])
    parser.add_argument("--host", nargs=3, help=argparse.SUPPRESS)
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.host:
        return host(*options.host)
    for store in options.stores or ["disk", "bucket"]:
        if store == "bucket" and not options.isolated:
            again = [__file__, f"--kills={options.kills}", "--stores=bucket", "--isolated"]
            subprocess.run(emulator.isolated([sys.executable, *again]), check=True)
            continue
        with tempfile.TemporaryDirectory() as folder:
            os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{folder}/compiled")
            if store == "bucket":
                emulator.Emulator()
            root = emulator.BUCKET if store == "bucket" else folder
            print(f"{store}: {soak(root, options.kills)}", flush=True)
        os.environ.pop("JAX_COMPILATION_CACHE_DIR")


if __name__ == "__main__":
    main()
