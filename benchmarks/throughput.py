"""Steps per second as a ratio to a hand-written loop, in one process.

Contenders take short turns in a shuffled order. Each figure is the median, with quartiles, of the
ratios within a round. The control is the hand-written loop against itself.
"""

import argparse
import os
import random
import time
import warnings

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")  # No effect on an accelerator.

import contenders
import jax
import numpy as np
from workloads import WORKLOADS


def seconds(train, steps):
    began = time.perf_counter()
    train(steps)
    return time.perf_counter() - began


def race(runners, rounds, round_seconds):
    """The steps in a round, and each runner's time in every round."""
    for train in runners.values():
        train(8)
    steps = 8 * max(1, round(round_seconds / seconds(runners["by hand"], 8)))
    steps = 8 * max(1, round(steps / 8 * round_seconds / seconds(runners["by hand"], steps)))
    times = {name: [] for name in runners}
    for turn in range(rounds):
        for name in random.Random(turn).sample(list(runners), len(runners)):
            times[name].append(seconds(runners[name], steps))
    return steps, {name: np.array(each) for name, each in times.items()}


def spread(ratios):
    low, middle, high = np.percentile(ratios, [25, 50, 75])
    return f"{middle:.2f} ({low:.2f}-{high:.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--strategies", nargs="+", default=["jit", "pmap", "zero1", "fsdp"])
    parser.add_argument("--peer", choices=["keras", "kauldron"])
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--round-seconds", type=float, default=1.0)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Device .* holds")  # The other contenders' arrays.
    print(f"jax {jax.__version__}, {jax.device_count()} × {jax.devices()[0].device_kind}")
    for name in options.workloads:
        workload = WORKLOADS[name]
        if options.peer and not workload.width:
            continue
        data = workload.data()
        runners = dict.fromkeys(["by hand", "control"], contenders.by_hand(workload, data))
        if options.peer:
            runners[options.peer] = getattr(contenders, options.peer)(workload, data)
        else:
            runners["NNX tutorial"] = contenders.tutorial(workload, data)
            if workload.width:
                runners["by hand, 8 steps a call"] = contenders.by_hand(workload, data, unroll=8)
        # Compiling a thousand arrays takes minutes for each strategy.
        for strategy in options.strategies[: 1 if name == "many" else None]:
            runners[f"meshfit {strategy}"] = contenders.with_meshfit(workload, data, strategy)
        steps, times = race(runners, options.rounds, options.round_seconds)
        print(f"\n{name}: by hand, {steps / np.median(times['by hand']):,.0f} steps/s")
        for runner in list(runners)[1:]:
            line = f"  {runner:24} {spread(times['by hand'] / times[runner])}"
            if options.peer and runner.startswith("meshfit"):
                line += f"   against {options.peer}: {spread(times[options.peer] / times[runner])}"
            print(line, flush=True)


if __name__ == "__main__":
    main()
