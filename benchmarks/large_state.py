"""Creates, trains, saves and restores 6 GB of state under FSDP on 8 virtual devices.

Virtual devices live in host memory, so each peak includes the state itself. It needs Linux, and
24 GB of memory.
"""

import contextlib
import gc
import io
import os
import re
import tempfile
import time
from pathlib import Path

os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="8")

import contenders
import jax
from flax import nnx
from workloads import Workload, noise

import meshfit


class Phases(meshfit.Callback):
    def __init__(self):
        self.began = time.perf_counter()

    def end(self, name, trainer):
        peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
        total = sum(x.nbytes for x in jax.tree.leaves(trainer.state))
        share = max(trainer.placement().bytes.values()) / (total / 8)
        lines.append(
            f"{name:8} state {total / 1e9:.2f} GB, fullest device {share:.4f} × 1/8, "
            f"peak host memory {peak / 1e9:.1f} GB, {time.perf_counter() - self.began:.0f} s"
        )
        self.restart()

    def restart(self):
        Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
        self.began = time.perf_counter()

    def on_end(self, run):
        self.end("train", run.trainer)


def model(rngs):
    return nnx.Sequential(*(nnx.Linear(4096, 4096, rngs=rngs) for _ in range(30)))


def make(workdir):
    options = {"strategy": {"name": "fsdp"}, "steps": 2, "optimizer": {"learning_rate": 1e-5}}
    return contenders.make_trainer(
        Workload(model, None, 8), noise((4096,), count=16), workdir=workdir, **options
    )


lines = []
with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
    phases, trainer = Phases(), make(folder)
    assert trainer.step == 0
    phases.end("create", trainer)
    trainer.fit([phases])
    phases.end("save", trainer)
    del trainer
    gc.collect()
    phases.restart()
    trainer = make(folder)
    assert trainer.step == 2
    phases.end("restore", trainer)
print("\n".join(lines))
