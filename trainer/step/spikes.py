"""`skip_spikes`: tells a spike from a phase's recent gradient norms, which the state keeps.

Skipped steps' norms are kept too. So a level that lasts becomes the median, and is accepted.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from meshfit.model.state import State
from meshfit.step.phases import PhaseSpec, joined
from meshfit.trees import PyTree

_KEPT, _FEWEST, _MOST_IN_A_ROW = 20, 5, 10


def no_history(phases: Sequence[PhaseSpec]) -> PyTree:
    """The first value of `State.spike_history`. A norm of 0 is a place that is still empty."""
    norms = joined({phase.name: jnp.zeros(_KEPT, jnp.float32) for phase in phases})
    return {"norms": norms, "in_a_row": jnp.zeros((), jnp.int32)}


def is_history(path: str) -> bool:
    """Whether an array of the state is one that comes and goes with `skip_spikes`."""
    return path.startswith("spike_history/")


class Spike(NamedTuple):
    """What `find` makes of a step."""

    phase: jax.Array  # The index of the phase that spiked, or -1.
    median: jax.Array  # Of that phase's recent norms.


def find(
    state: State, phases: Sequence[PhaseSpec], norms: jax.Array, faulty: jax.Array, factor: float
) -> Spike:
    """The spike in a step, if that was the first thing to go wrong in it.

    `norms` and `faulty` have an item for each phase. A phase after a spike sees the weights that
    the spike has spoiled, so even a NaN there proves nothing.
    """
    history = state.spike_history
    medians = jnp.stack([_median(phase.state_in(history["norms"])) for phase in phases])
    is_large = norms > factor * medians
    first = (is_large | faulty).argmax()
    may_skip = ~state.halted & (history["in_a_row"] < _MOST_IN_A_ROW)
    return Spike(jnp.where(may_skip & is_large[first] & ~faulty[first], first, -1), medians[first])


def noted(
    state: State, phases: Sequence[PhaseSpec], norms: jax.Array, spike: Spike, is_sound: jax.Array
) -> State:
    """`state` with a step's `norms` in its history, and its spike counted."""
    history, is_spike, recent = state.spike_history, spike.phase >= 0, {}
    for i, phase in enumerate(phases):
        old = phase.state_in(history["norms"])
        # A phase that is not due, or a batch with no weight, has a norm of 0.
        counts = (is_sound | (i <= spike.phase)) & (norms[i] > 0)
        recent[phase.name] = jnp.where(counts, jnp.append(old[1:], norms[i].astype(old.dtype)), old)
    in_a_row = jnp.where(is_sound, 0, history["in_a_row"] + is_spike)
    history = {"norms": joined(recent), "in_a_row": in_a_row}
    return dataclasses.replace(state, spikes=state.spikes + is_spike, spike_history=history)


def _median(recent: jax.Array) -> jax.Array:
    """The median of the places that are filled. Infinite while they are too few to go by."""
    count, falling = (recent > 0).sum(), jnp.sort(recent, descending=True)
    middle = falling[(count - 1) // 2] / 2 + falling[count // 2] / 2
    return jnp.where(count >= _FEWEST, middle, jnp.inf)
