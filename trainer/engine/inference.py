"""Passes over a whole split, for `evaluate` and `predict`."""

import collections
import contextlib
import functools
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

import jax

from meshfit import trees
from meshfit.cluster.activity import Doing, doing
from meshfit.data.fields import Fields, where
from meshfit.data.keeping import Kept, as_array
from meshfit.data.loader import Loader
from meshfit.data.prefetch import prefetched
from meshfit.data.shards import Shards
from meshfit.data.sources import Source
from meshfit.data.splits import encoders_of, example_of
from meshfit.engine import vocabularies
from meshfit.engine.engine import Engine
from meshfit.engine.stepper import MOST_IN_FLIGHT, SLOW_SECONDS
from meshfit.errors import UsageError
from meshfit.metrics.totals import Accumulator, Entry, require_room
from meshfit.step.routes import Call, example_in
from meshfit.trees import PyTree

Split = tuple[Source, Fields]
# What a method gave for a batch, the number of its examples, and their kept fields.
_Result = tuple[PyTree, int, Kept]


def evaluate(engine: Engine, split: Split) -> dict[str, Any]:
    """The loss's metrics over a split, and the number of its examples."""
    examples, metrics = 0, None
    for (totals, collected), rows, _ in _results("loss", engine, split):
        metrics = metrics or Accumulator(totals.entries, is_for_log=False)
        metrics.add(totals.values, collected)
        examples += rows
        if examples == rows and (length := split[0].length):
            require_room(totals.entries, length, is_for_log=False)
    assert metrics
    return {"examples": examples, **metrics.values()}


def metrics_of(engine: Engine, split: Split) -> tuple[Entry, ...]:
    """The metrics that `evaluate` would give, from a trace. It refuses what that would refuse."""
    entries = engine.analysis.entries(_whole_batch("loss", engine, split))
    require_room(entries, split[0].length or 0, is_for_log=False)
    return entries


def predict(engine: Engine, split: Split, keep: Sequence[str] = ()) -> PyTree:
    """`outputs` for a whole split. With `keep`, a dict that has those fields too."""
    batches, kept = zip(*predictions(engine, split, keep), strict=True)
    outputs = jax.tree.map(trees.join_rows, *batches)
    if not keep:
        return outputs
    return {
        **outputs,
        **{name: as_array([x for each in kept for x in each[name]]) for name in keep},
    }


def predictions(
    engine: Engine, split: Split, keep: Sequence[str] = ()
) -> Generator[tuple[PyTree, Kept], None, None]:
    """`outputs` and the fields to `keep`, a batch at a time. With those, the outputs are a dict."""
    for outputs, _, kept in _results("outputs", engine, split, keep):
        if keep and not isinstance(outputs, Mapping):
            outputs = outputs._asdict() if hasattr(outputs, "_asdict") else {"output": outputs}
        if taken := [name for name in keep if name in outputs]:
            raise UsageError(
                f"{taken[0]!r} is both a field to keep and an output. Rename it in outputs()."
            )
        yield outputs, kept


def _whole_batch(method: str, engine: Engine, split: Split) -> Call:
    """The call that a plain loop would make first."""
    config = engine.config
    example = example_of(*split, config, engine.devices, training=False)
    return Call.of(
        method, False, example, min(config.batch_size, split[0].length or config.batch_size)
    )


def _batch_size(method: str, engine: Engine, split: Split) -> int:
    """The rows to read at once: a microbatch's worth, if that is proven to give the same result."""
    config, length = engine.program.config, split[0].length
    part = -(-config.batch_size // config.microbatches)
    if part == config.batch_size or (length and length <= part):
        return part
    if length and not split[0].buckets:
        # The sizes that the batches would have, and that of a plain loop's last one.
        call = _whole_batch(method, engine, split)
        sizes = {part, length % part, length % config.batch_size} - {0}
        if not any(engine.analysis.why_not_in_parts(call, size) for size in sizes):
            return part
    return config.batch_size


def _results(
    method: str, engine: Engine, split: Split, keep: Sequence[str] = ()
) -> Iterator[_Result]:
    """Each batch's result, on the host."""
    engine.snapshot.require_the_same_on_every_host()
    program, state = engine.program, engine.progress.state
    vocabularies.refuse_another(engine.progress, encoders_of(split[0]))
    shards = Shards(program.strategy, _batch_size(method, engine, split))
    in_flight: collections.deque[_Result] = collections.deque()
    most = 1
    loader = Loader(*split, shards, engine.config, training=False, keep=keep)
    fields_read = functools.cache(engine.analysis.fields_read)
    with (
        contextlib.closing(loader),
        prefetched(loader.evaluation_blocks(), loader.cancelled) as blocks,
    ):
        for index, (block, rows, kept) in enumerate(blocks):
            while len(in_flight) >= most:
                began = time.perf_counter()
                result = _fetch(in_flight.popleft())
                most = 1 if time.perf_counter() - began > SLOW_SECONDS else MOST_IN_FLIGHT
                yield result
            if engine.between_batches:
                engine.between_batches()
            if loader.fields.has_flaws:
                call = Call.of(method, False, example_in(block), len(rows))
                loader.fields.refuse_flaws(fields_read(call))
            with doing(Doing.COMPILING if index == 0 else Doing.DEVICES):
                in_flight.append((program.read(method, state, block, rows, index), len(rows), kept))
    if not in_flight:
        raise UsageError(f"{where(split[1].split)} is empty. Give it examples or drop it.")
    yield from map(_fetch, in_flight)


def _fetch(result: _Result) -> _Result:
    with doing(Doing.DEVICES):
        return jax.device_get(result[0]), *result[1:]
