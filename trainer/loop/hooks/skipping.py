"""Tells of each step that `skip_spikes` leaves out, with the examples of its batch."""

from typing import Any

import numpy as np

from meshfit.checkpoints.record import DATA_KEY
from meshfit.console import notice
from meshfit.data.mixtures import MixedOrder, Mixture
from meshfit.data.order import Order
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
        values["positions"], batch = [first, last], f"rows {first} to {last} of those of train_on"
    elif source.has_stream:  # Its examples have no indices.
        values["positions"] = [first, last]
        batch = f"the examples at position {first} to {last} of 'train'"
    else:
        values["examples"] = _names(engine, source, first + np.arange(size))
        batch = f"the examples at index {some_of(values['examples'], _MOST_SHOWN)} of 'train'"
    notice(
        f"Step {spike.step} was skipped: its gradient norm{within} was {spike.norm:.4g}, and the "
        f"recent median {spike.median:.4g}. The batch had {batch}."
    )
    write_line(run, spike.step, SPIKES, values)


def _names(engine: Engine, source: Source, positions: np.ndarray) -> list[int | str]:
    """What errors call the examples at these positions. None of them is read."""
    config, origin = engine.config, engine.progress.hooks[DATA_KEY]["mix"]
    if source.mixture:
        order = MixedOrder(source.mixture, config.seed, config.shuffle, origin)
        return [source.label(index) for index in order[positions].tolist()]
    if origin:  # It goes on from its place in an earlier mixture.
        alone = Mixture(dict.fromkeys(origin["shares"], source), origin["shares"])
        return MixedOrder(alone, config.seed, config.shuffle, origin)[positions].tolist()
    return Order(len(source.raw), config.seed, config.shuffle)[positions].tolist()
