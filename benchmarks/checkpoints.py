"""A save and a restore of 1 GB against PyTorch's, and the size of a later LoRA save."""

import argparse
import contextlib
import io
import os
import tempfile
import time
from pathlib import Path

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")

import contenders
import jax
import numpy as np
import torch
from etils import epath
from flax import nnx
from workloads import Workload, noise

from meshfit.checkpoints import restoring
from meshfit.checkpoints.record import Record
from meshfit.checkpoints.saving import Saver


def trained(steps, **changes):
    def model(rngs):
        return nnx.Sequential(*(nnx.Linear(2048, 2048, rngs=rngs) for _ in range(20)))

    changes |= {"steps": steps, "strategy": {"name": "fsdp"}}
    trainer = contenders.make_trainer(Workload(model, None, 8), noise((2048,), count=64), **changes)
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.fit()
    return trainer


def seconds(function, *arguments):
    os.sync()  # So that nobody pays for another's writes.
    began = time.perf_counter()
    result = function(*arguments)  # Held, so that freeing it is not timed.
    took = time.perf_counter() - began
    del result
    return took


def against_pytorch(folder, rounds):
    trainer = trained(2)
    state, config, root = trainer.state, trainer._engine.snapshot.saved, epath.Path(folder)
    tensors = [torch.from_numpy(np.array(x)) for x in jax.tree.leaves(state)]
    program = trainer._engine.program
    target = restoring.Target(program.layout, program.phases, config, True, None)
    stalls, times = [], []

    def save(step):
        began = time.perf_counter()
        saver.save(state, Record(step, 0, config, {}), None)
        stalls.append(time.perf_counter() - began)
        saver.wait()

    def restore(step):
        return jax.block_until_ready(restoring.restore(root, step, target)[0])

    def torch_save(step):
        with open(folder / f"{step}.pt", "wb") as file:
            torch.save(tensors, file)
            file.flush()
            os.fsync(file.fileno())

    def torch_load(step):
        return torch.load(folder / f"{step}.pt")

    with Saver(root, None, [], lambda _: 1) as saver:
        for step in range(rounds + 1):
            times.append([seconds(f, step) for f in (save, torch_save, restore, torch_load)])
            (root / str(step)).rmtree()
            (folder / f"{step}.pt").unlink()
    saves, their_saves, restores, loads = np.array(times[1:]).T  # The first compiles the checksums.
    print(f"{sum(x.nbytes for x in tensors) / 1e9:.2f} GB of state; speed ÷ PyTorch's")
    for name, ours, theirs in (("save", saves, their_saves), ("restore", restores, loads)):
        both = f"{np.median(ours):.2f} s against {np.median(theirs):.2f} s"
        print(f"  {name:8} {np.median(theirs / ours):.2f}  ({both})")
    print(f"  The loop waits for {np.median(stalls[1:] / saves):.2f} of a save.")


def adapters(folder):
    state = trained(2, workdir=folder, lora={"rank": 16}, checkpoint={"every": 1}).state
    named = jax.tree.flatten_with_path((state.params, state.opt_state))[0]
    own = sum(x.nbytes for path, x in named if "lora" in jax.tree_util.keystr(path))
    stored = sum(x.stat().st_size for x in (folder / "checkpoints/2").rglob("*") if x.is_file())
    print(f"A later LoRA save ÷ the adapters and their optimizer's state: {stored / own:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        against_pytorch(Path(first), rounds)
        adapters(Path(second))
