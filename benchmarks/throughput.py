"""Steps per second as a ratio to the best hand-written loop, in one process.

Contenders take short turns in a shuffled order. Each figure is the median, with quartiles, of the
ratios within a round. The hand-written loop is tried with several numbers of steps in a call, and
the fastest in a trial beforehand is the baseline. The control is that loop against itself.
"""

import argparse
import os
import random
import warnings

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")  # No effect on an accelerator.

import contenders
import jax
import numpy as np
from workloads import WORKLOADS, seconds


def best_by_hand(workload, data, round_seconds):
    """The fastest hand-written loop, its steps in a call, and the steps that make a round."""
    loops = {unroll: contenders.by_hand(workload, data, unroll) for unroll in workload.unrolls}
    most = max(loops)
    for train in loops.values():
        train(most)
    steps = most * max(1, round(round_seconds / seconds(loops[most], most)))
    times = race(loops, 3, steps)
    unroll = min(loops, key=lambda unroll: np.median(times[unroll]))
    return loops[unroll], unroll, steps


def race(runners, rounds, steps):
    """Each runner's time in every round."""
    times = {name: [] for name in runners}
    for turn in range(rounds):
        for name in random.Random(turn).sample(list(runners), len(runners)):
            times[name].append(seconds(runners[name], steps))
    return {name: np.array(each) for name, each in times.items()}


def spread(ratios):
    low, middle, high = np.percentile(ratios, [25, 50, 75])
    return f"{middle:.2f} ({low:.2f}-{high:.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--strategies", nargs="+", default=["jit", "pmap", "zero1", "fsdp"])
    parser.add_argument("--peer", choices=["keras", "kauldron", "torch"])
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--round-seconds", type=float, default=1.0)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Device .* holds")  # The other contenders' arrays.
    print(f"jax {jax.__version__}, {jax.device_count()} × {jax.devices()[0].device_kind}")
    for name in options.workloads:
        workload = WORKLOADS[name]
        if options.peer and not (workload.width or (options.peer == "torch" and workload.sizes)):
            continue
        data = workload.data()
        by_hand, unroll, steps = best_by_hand(workload, data, options.round_seconds)
        runners = dict.fromkeys(["by hand", "control"], by_hand)
        if options.peer:
            runners[options.peer] = getattr(contenders, options.peer)(workload, data)
        else:
            runners["NNX tutorial"] = contenders.tutorial(workload, data)
        # Compiling a thousand arrays takes minutes for each strategy.
        for strategy in options.strategies[: 1 if name == "many" else None]:
            runners[f"meshfit {strategy}"] = contenders.with_meshfit(workload, data, strategy)
        for train in runners.values():
            train(max(workload.unrolls))
        times = race(runners, options.rounds, steps)
        speed = steps / np.median(times["by hand"])
        print(f"\n{name}: by hand, at {unroll} steps a call, {speed:,.1f} steps/s")
        for runner in list(runners)[1:]:
            line = f"  {runner:24} {spread(times['by hand'] / times[runner])}"
            if options.peer and runner.startswith("meshfit"):
                line += f"   against {options.peer}: {spread(times[options.peer] / times[runner])}"
            print(line, flush=True)


if __name__ == "__main__":
    main()
