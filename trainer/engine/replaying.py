"""Finds the batch of the step that an engine would take next, and hands both to the debugger."""

import jax
import numpy as np

from meshfit.checkpoints.record import DATA_KEY
from meshfit.cluster import hosts
from meshfit.console import notice
from meshfit.data.feed import Feed
from meshfit.data.loader import example_names
from meshfit.data.shards import Shards
from meshfit.debugging import eager as eagerly
from meshfit.debugging.diagnosis import Diagnosis, Examples
from meshfit.debugging.replay import Replay
from meshfit.engine import kept_batch
from meshfit.engine.engine import Engine
from meshfit.errors import UsageError
from meshfit.trees import Batch, Json


def debug(engine: Engine, eager: bool) -> Diagnosis:
    if eager and hosts.count() > 1:
        raise UsageError("An eager step needs every array on one host. Run it in one process.")
    block, examples = _next_batch(engine)
    if engine.workdir and not engine.step:
        notice(f"{engine.workdir.path} has no checkpoint, so this is the first step.")
    program, state = engine.program, engine.progress.state
    if eager:
        return eagerly.diagnose(program, state, block, examples)
    return Replay(program, state, block, engine.step + 1).diagnose(examples)


def next_examples(engine: Engine, is_fed: bool) -> Examples:
    """The names of the examples in the next step's batch."""
    rows = np.arange(engine.config.batch_size)
    if is_fed:
        return Examples(rows.tolist(), "in row {} of the batch")
    source, positions = engine.splits["train"][0], engine.progress.position + rows
    names = example_names(source, engine.config, data_state(engine), positions)
    if not source.has_stream:
        return Examples(names, "at index {} of 'train'")
    is_shuffled = source.is_stream and source.raw.shuffle > 1
    return Examples(names, "at position {} of 'train'" + " after shuffling" * is_shuffled)


def data_state(engine: Engine) -> Json:
    """The `Splits.state` where the run stands."""
    progress = engine.progress
    return engine.data.any_splits.state(progress.hooks.get(DATA_KEY, {}), progress.position)


def _next_batch(engine: Engine) -> tuple[Batch, Examples]:
    config, program = engine.config, engine.program
    shards = Shards(program.strategy, config.batch_size, program.config.microbatches)
    if (kept := kept_batch.read(engine)) is not None:
        if (rows := len(jax.tree.leaves(kept)[0])) != config.batch_size:
            raise UsageError(f"The batch that stopped the run has {rows} rows. Set batch_size so.")
        return Feed(shards).place(kept), next_examples(engine, is_fed=True)
    if "train" not in engine.data.any_splits.sources:
        raise UsageError(
            f"Step {engine.step + 1} has no batch to replay: make_data has no 'train' split, and a "
            "loop of your own keeps only the batch that stopped it."
        )
    position = engine.progress.position
    with engine.splits.training_loader(shards, config, position, data_state(engine)) as loader:
        block, _ = next(loader.training_blocks(1, 1), (None, 0))
    if block is None:
        raise UsageError("debug needs a whole batch, but the 'train' stream has ended.")
    return block, next_examples(engine, is_fed=False)
