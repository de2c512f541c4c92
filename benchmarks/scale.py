"""Compiles a transformer's FSDP step for TPU slices that are not there. Needs the tpu extra.

Traffic is what one chip sends in a step, read from the compiled program's collectives as ring
algorithms. The minimum gathers each weight twice and scatters its gradient once, in bfloat16.
"""

import argparse
import collections
import math
import os
import re

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")

import jax
import workloads  # noqa: F401  Puts the examples on the path.
from language_model import get_config

from meshfit import trees
from meshfit.planning.compiling import lower_step
from meshfit.planning.planner import Planner
from meshfit.trainer import engine_of

COLLECTIVE = re.compile(
    r"= (.*?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(-start)?\(.*"
)


def trip_counts(computations):
    """How often each loop's body runs. The compiler writes some reduce-scatters as loops."""
    counts = {}
    loops = re.findall(r"condition=(%\S+), body=(%[^\s,]+)", "".join(computations.values()))
    for condition, body in loops:
        test, text = computations[condition], computations[body]
        index = int(re.search(r"get-tuple-element\(.*index=(\d+)", test)[1])
        counter = re.findall(r"%[^\s,)]+", re.search(r"ROOT .* tuple\((.*)", text)[1])[index]
        step = re.search(rf"{re.escape(counter)} = \S+ add\(\S+ (%[^\s)]+)\)", text)[1]
        stride = re.search(rf"{re.escape(step)} = \S+ constant\((\d+)", text)[1]
        counts[body] = -(-int(re.search(r"constant\((\d+)", test)[1]) // int(stride))
    return counts


def traffic(text, chips):
    """Bytes sent, by kind of collective."""
    sent, channels = collections.Counter(), set()
    computations = {part.split()[0]: part for part in text.strip().split("\n\n") if part.strip()}
    trips = trip_counts(computations)
    for name, computation in computations.items():
        for found in COLLECTIVE.finditer(computation):
            # An asynchronous collective is listed once in each fusion that it overlaps with.
            channel = re.search(r"channel_id=(\d+)", found[0])
            if channel and (channel[1], found[1].split("{")[0]) in channels:
                continue
            channels.add((channel and channel[1], found[1].split("{")[0]))
            arrays = re.findall(r"[a-z]+(\d+)\[([\d,]*)\]", found[1])
            sizes = [
                int(bits) // 8 * math.prod(map(int, filter(None, shape.split(","))))
                for bits, shape in arrays
            ]
            kind, size = found[2], max(sizes) if found[3] else sum(sizes)
            # The TPU compiler writes a reduce-scatter as an all-reduce fused with a slice.
            if kind == "all-reduce" and "all-reduce-scatter" in computation.partition("\n")[0]:
                kind, size = "reduce-scatter", size / chips
            size *= trips.get(name, 1)
            factor = {"all-reduce": 2, "reduce-scatter": chips}.get(kind, 1)
            sent[kind] += size if kind == "collective-permute" else size * factor * (1 - 1 / chips)
    return sent


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--topologies", nargs="+", default=["v5e:2x4", "v5e:8x8", "v5e:16x16"])
    for topology in parser.parse_args().topologies:
        chips = math.prod(map(int, topology.partition(":")[2].split("x")))
        config = get_config()
        config.model = {"width": 2048, "heads": 16, "layers": 2, "length": 1024}
        config.update(batch_size=4 * chips, precision="bfloat16", workdir=None)
        trainer = config.trainer(config)
        planner = Planner(engine_of(trainer).subject(), None, topology)
        program = planner.program(planner.own)
        compiled = lower_step(program, planner.example, 1).compile()
        usage, sent = compiled.memory_analysis(), traffic(compiled.as_text(), chips)
        weights = sum(x.size for x in jax.tree.leaves(program.layout.params))
        kinds = ", ".join(f"{kind} {size / 2**20:.0f}" for kind, size in sent.items())
        print(
            f"{topology} ({chips} chips, {weights / 1e6:.0f}M parameters), MiB per chip: "
            f"arguments {usage.argument_size_in_bytes / 2**20:.1f} "
            f"(minimum {trees.total_bytes(program.layout) / chips / 2**20:.1f}), "
            f"temporaries {usage.temp_size_in_bytes / 2**20:.0f}, "
            f"traffic {sum(sent.values()) / 2**20:.0f} "
            f"(minimum {3 * 2 * weights * (1 - 1 / chips) / 2**20:.0f}; {kinds})",
            flush=True,
        )


if __name__ == "__main__":
    main()
