"""Tells of each step that `skip_spikes` leaves out, with the examples of its batch."""

from typing import Any

import numpy as np

from meshfit.checkpoints.record import DATA_KEY
from meshfit.console import notice
from meshfit.data.loader import example_names
from meshfit.data.sources import Source
from meshfit.engine.engine import Engine
from meshfit.engine.stepper import SkippedStep
from meshfit.errors import some_of
from meshfit.loop.run import Run, write_line
from meshfit.reporting.writers import SPIKES
from meshfit.step.phases import ONLY

_MOST_SHOWN = 16


def log_spike(engine: Engine, source: Source | None, run: Run, spike: SkippedStep) -> None:
    """Prints and logs a skipped step. `source` is the training split, or None in a user's loop."""
    size = engine.config.batch_size
    first = engine.progress.position - (engine.step - spike.step + 1) * size
    last = first + size - 1
    values: dict[str, Any] = {"grad_norm": spike.norm, "median": spike.median}
    within = ""
    if spike.phase != ONLY:
        values["phase"], within = spike.phase, f" in phase {spike.phase!r}"
    if source is None:
        values["positions"] = [first, last]
        batch = f"rows {first} to {last} of all given to train_on"
    elif source.has_stream:  # Its examples have no indices.
        values["positions"] = [first, last]
        batch = f"the examples at position {first} to {last} of 'train'"
    else:
        stored = engine.progress.hooks[DATA_KEY]
        values["examples"] = example_names(source, engine.config, stored, first + np.arange(size))
        batch = f"the examples at index {some_of(values['examples'], _MOST_SHOWN)} of 'train'"
    notice(
        f"Step {spike.step} was skipped: its gradient norm{within} was {spike.norm:.4g}, and the "
        f"recent median {spike.median:.4g}. The batch had {batch}."
    )
    write_line(run, spike.step, SPIKES, values)
