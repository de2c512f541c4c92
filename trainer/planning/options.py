"""The ways to run that the planner weighs."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from meshfit.analysis.survey import Survey
from meshfit.model.site import has_length
from meshfit.step.program import Program
from meshfit.strategies.arrangements import Arrangement, Widths
from meshfit.strategies.registry import BUILT_IN, LEANEST, is_mapped

# With this many microbatches for each stage, a pipeline idles for less than a fifth of the time.
_PARTS_PER_STAGE = 4


def arrangements(
    own: Arrangement, devices: Sequence[Any], facts: Survey, shapes: Collection[tuple[int, ...]]
) -> list[Arrangement]:
    """`shapes` are those of the modules' results. Some arrangements may not suit the model."""
    count = len(devices)
    # Links between slices, or between hosts without a torus, are the slow ones.
    island = "slice_index" if devices[0].platform == "tpu" else "process_index"
    islands = len({getattr(device, island, 0) for device in devices})
    widths = [Widths(replicas=n) for n in (islands, own.widths.replicas) if n < count]
    widths += [Widths(tensor=n) for n in (own.widths.tensor, 2, 4, 8)]
    found = [Arrangement(name) for name in BUILT_IN]
    found += [Arrangement(LEANEST, each) for each in (*widths, *_splits(count, facts, shapes))]
    if own.strategy != "auto":
        found.append(own)
    elif own.widths.declared:
        found += [Arrangement(name, own.widths) for name in BUILT_IN if not is_mapped(name)]
    return list(dict.fromkeys(found))


def _splits(count: int, facts: Survey, shapes: Collection[tuple[int, ...]]) -> Iterator[Widths]:
    """Each width alone, and `sequence` beside `experts`. Not every product, to stay quick."""
    divisors = [n for n in range(2, count + 1) if count % n == 0]
    if facts.heads:
        lengths = [n for n in divisors if math.gcd(*facts.heads) % n == 0]
    else:
        lengths = [n for n in divisors if any(has_length(shape, n) for shape in shapes)]
    yield from (Widths(sequence=n) for n in lengths)
    if "stages" in facts.handed:
        yield from (Widths(stages=n) for n in divisors)
    if "experts" in facts.handed:
        yield from (Widths(experts=n) for n in divisors)
        yield from (Widths(sequence=n, experts=count // n) for n in lengths)


def offloads(
    arrangement: Arrangement, own: Arrangement, chosen: tuple[str, ...], devices: Sequence[Any]
) -> list[tuple[str, ...]]:
    """`own` and `chosen` are the config's arrangement and offload."""
    found: list[tuple[str, ...]] = [()]
    if arrangement == own or not is_mapped(arrangement.strategy):
        found.append(chosen)
    if arrangement.strategy == LEANEST and devices[0].platform != "cpu":
        found += [("activations",), ("optimizer",), ("activations", "optimizer")]
    return list(dict.fromkeys(found))


def microbatch_counts(program: Program, own: int) -> list[int]:
    """Powers of two, and the count that leaves each device one row. `own` is the config's."""
    rows = -(-program.config.batch_size // program.strategy.shards)
    counts = [*(2**i for i in range(rows.bit_length())), rows]
    if (stages := program.site.axes.stages.width) > 1:
        counts = [n for n in counts if n >= min(rows, _PARTS_PER_STAGE * stages)]
    return sorted({own, *counts})
