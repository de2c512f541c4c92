"""Start-up, growth with the length of a run, and the cost of watching it, each as a ratio."""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")

import numpy as np

FIRST_STEP = """
import os, sys
import contenders
from workloads import WORKLOADS
workload = WORKLOADS["mlp512"]
if sys.argv[1] == "by hand":
    contenders.by_hand(workload, workload.data())(1)
    os._exit(0)
import meshfit
class Leave(meshfit.Callback):
    def on_step(self, run):
        if sys.argv[1] == "leave":
            os._exit(0)
changes = {"steps": int(sys.argv[2]), "workdir": sys.argv[3] or None}
trainer = contenders.make_trainer(workload, workload.data(), **changes)
trainer.fit([Leave()])
"""


def startup(folder, rounds=7):
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(folder / "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }

    def seconds(env, *arguments):
        began = time.perf_counter()
        words = [sys.executable, "-c", FIRST_STEP, *map(str, arguments)]
        subprocess.run(
            words,
            cwd=Path(__file__).parent,
            env=os.environ | env,
            check=True,
            stdout=subprocess.DEVNULL,
        )
        return time.perf_counter() - began

    seconds(cache, "finish", 1, folder / "resumed")
    seconds(cache, "by hand")
    times = np.array(
        [
            [
                seconds({}, "by hand"),
                seconds({}, "leave", 99, ""),
                seconds({}, "leave", 99, folder / f"fresh-{turn}"),
                seconds(cache, "leave", 99, folder / "resumed"),
                seconds(cache, "by hand"),
            ]
            for turn in range(rounds)
        ]
    )
    print(f"Process start to first step; by hand takes {np.median(times[:, 0]):.1f} s")
    names = ["no workdir", "new workdir", "resume, warm cache", "by hand, warm cache"]
    for name, ratio in zip(names, np.median(times[:, 1:] / times[:, :1], 0), strict=True):
        print(f"  {name:22} {ratio:.2f}")


def own_memory():
    """Leaves out the pages of mapped files, which the system takes back as it needs."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) / 1024


def mapped_trainer(folder, count):
    import contenders
    from workloads import WORKLOADS

    data = {name: np.load(folder / f"{name}{count}.npy", mmap_mode="r") for name in "xy"}
    return contenders.with_meshfit(WORKLOADS["mlp32"], data, "jit")


def memory_after(folder, count, steps):
    train = mapped_trainer(folder, count)
    train(steps)
    return own_memory()


def growth(folder, rounds=7, steps=1000, counts=(60_000, 600_000)):
    from workloads import noise, seconds

    for name, column in noise((784,), np.uint8, count=counts[0]).items():
        for count in counts:
            np.save(folder / f"{name}{count}.npy", np.concatenate([column] * (count // counts[0])))
    # A process each, so that neither figure includes what the other run compiled.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        jobs = [(folder, counts[0], steps), (folder, counts[1], 10 * steps)] * rounds
        early, late = np.median(np.reshape(pool.starmap(memory_after, jobs, 1), (-1, 2)), 0)
    small, large = (mapped_trainer(folder, count) for count in counts)
    small(steps)
    large(steps)
    ratios = [seconds(large, 10 * steps) / 10 / seconds(small, steps) for _ in range(rounds)]
    print(
        f"At 10× the steps and 10× a memory-mapped dataset: time per step {np.median(ratios):.2f}, "
        f"host memory {late / early:.2f} ({early:.0f} to {late:.0f} MiB)"
    )


def watching(folder, rounds=15, steps=16):
    import contenders
    from workloads import WORKLOADS, seconds

    workload = WORKLOADS["transformer256"]
    data = workload.data()
    ways = {"defaults": {}, "log_norms": {"log_norms": True}, "skip_spikes": {"skip_spikes": 10}}
    trains = [
        contenders.with_meshfit(workload, data, "jit", **changes) for changes in ways.values()
    ]
    for train in trains:
        train(steps)
    times = np.zeros((rounds, len(trains)))
    for turn in range(rounds):
        for i in np.roll(range(len(trains)), turn):  # So that none always goes first.
            times[turn, i] = seconds(trains[i], steps)
    each = np.median(times[:, 0]) / steps
    print(f"Speed on transformer256; with the defaults a step takes {each:.2f} s")
    for name, ratios in zip(list(ways)[1:], (times[:, :1] / times[:, 1:]).T, strict=True):
        low, middle, high = np.percentile(ratios, [25, 50, 75])
        print(f"  {name:22} {middle:.3f} (quartiles {low:.3f} to {high:.3f})")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (startup, growth, watching)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().only:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
