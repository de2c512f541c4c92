"""Names the examples of the batch that stopped a run."""

import contextlib
import json

from meshfit.checkpoints.record import DATA_KEY
from meshfit.configs.validation import with_changes
from meshfit.data.shards import Shards
from meshfit.engine.engine import Engine
from meshfit.errors import UsageError, some_of

_MOST_SHOWN = 32


def describe_bad_batch(engine: Engine) -> str:
    """Describes the batch that the guard refused. The run stands just before it."""
    config, progress = with_changes(engine.config, {"loader.workers": 0}), engine.progress
    if engine.splits["train"][0].has_stream:  # Its examples have no indices.
        last = progress.position + config.batch_size - 1
        return f"The batch had the examples at position {progress.position} to {last} of 'train'."
    shards = Shards(engine.program.strategy, config.batch_size)
    stored = progress.hooks[DATA_KEY]
    with engine.splits.training_loader(shards, config, progress.position, stored) as loader:
        try:
            names, suspects = loader.name_next_batch()
        except UsageError as error:
            return f"The batch could not be read again: {error}"
    text = f"The batch had the examples at index {some_of(names, _MOST_SHOWN)} of 'train'"
    if len(names) > _MOST_SHOWN and (workdir := engine.workdir):
        file = workdir.path / f"bad-batch-{progress.step + 1}.json"
        with contextlib.suppress(OSError):
            workdir.store.write_whole(file, json.dumps(names).encode())
            text += f", all listed in {file.name}"
    return f"{text}." + (f" These are not finite: {some_of(suspects)}." if suspects else "")
