"""Runs a step's loss on real arrays, so that `print`, `float` and `breakpoint` work in it."""

import collections
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from meshfit import trees
from meshfit.configs.validation import with_changes
from meshfit.debugging import recording
from meshfit.debugging.diagnosis import (
    Diagnosis,
    Examples,
    Fault,
    ModuleRow,
    Sizes,
    describe_module,
    within,
)
from meshfit.debugging.observing import ModuleObserver, map_floats
from meshfit.debugging.turns import is_within
from meshfit.model.policy import Module
from meshfit.model.site import Site
from meshfit.model.stacked import Stacked
from meshfit.model.state import State
from meshfit.step.gradients import normalise
from meshfit.step.objective import Inputs, Objective
from meshfit.step.program import Program
from meshfit.step.random_keys import Purpose, random_key
from meshfit.trees import PyTree


def diagnose(program: Program, state: State, block: trees.Batch, batch: Examples) -> Diagnosis:
    """Calls each loss that is due after `state` once, on the whole batch. It takes no gradient."""
    rows, number = len(batch.names), int(state.step) + 1
    # Activation checkpointing traces its block, even when nothing is compiled.
    config = with_changes(program.config, {"remat": (), "remat_policy": None, "offload": ()})
    site, arrays = Site(program.strategy.devices[0]), state.model_arrays()
    given = jax.tree.map(lambda x: np.asarray(x).reshape(-1, *x.shape[3:])[:rows], block)
    key = jax.random.fold_in(random_key(config.seed, Purpose.TRAIN, number - 1), 0)
    inputs = Inputs(jax.tree.map(jnp.asarray, given), state.step, key, training=True)
    losses, modules, fault = dict[str, float](), list[ModuleRow](), None
    for phase in (x.name for x in program.phases if number % x.every == 0):
        calls = _Calls(rows)
        objective = Objective(
            program.methods, program.spec, config, site, phase=phase, observer=calls
        )
        with jax.disable_jit():
            tally, written = objective.loss(arrays, inputs)
        arrays |= written
        losses[phase] = float(normalise(tally.sums, tally.weights))
        modules += calls.table(phase)
        if not (fault or math.isfinite(losses[phase])):
            fault = calls.fault(phase, batch)
    note = "This was a forward pass alone. Without eager, it finds the line, and sees the gradient."
    return Diagnosis(number, batch, fault, losses, modules, notes=[note])


class _Calls(ModuleObserver):
    """Measures what goes into each module and what comes out."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows = rows
        self._sizes = collections.defaultdict[str, list[np.ndarray]](list)
        self._running: list[str | None] = [None]
        self._layers: dict[str, int] = {}  # The layer that each running `Stack` is at.
        self._first_nan: tuple[str | None, list[int]] | None = None

    def observe(
        self, module: Module, path: str, method: str, run: Callable[[], PyTree], inputs: PyTree
    ) -> PyTree:
        if isinstance(module, Stacked):
            self._layers.pop(path, None)
        elif method == "__call__" and "block_count" in vars(module):  # One of a stack's layers.
            self._layers[path] = self._layers.get(path, -1) + 1
        for stack in sorted((x for x in self._layers if is_within(path, x)), reverse=True):
            path = trees.path_of(stack, self._layers[stack], path[len(stack) :].lstrip("/"))
        map_floats(self._look, inputs)
        self._running.append(path)
        result = run()
        map_floats(self._look, result)
        self._running.pop()
        if method == "__call__":
            map_floats(lambda x: self._measure(path, x), result)
        return result

    def _look(self, x: jax.Array) -> jax.Array:
        """Notes the first NaN, as made by the module that is running."""
        # The user's own vmap or grad has no real arrays.
        is_new = self._first_nan is None and not isinstance(x, jax.core.Tracer)
        if is_new and (nans := np.asarray(jnp.isnan(x))).any():
            self._first_nan = self._running[-1], self._rows_of(nans)
        return x

    def _rows_of(self, flags: np.ndarray) -> list[int]:
        has_rows = flags.shape[:1] == (self._rows,)
        return np.flatnonzero(flags.reshape(self._rows, -1).any(1)).tolist() if has_rows else []

    def _measure(self, path: str, x: jax.Array) -> jax.Array:
        if not isinstance(x, jax.core.Tracer):
            self._sizes[path].append(np.asarray(recording.sizes(x[None])))
        return x

    def table(self, phase: str) -> list[ModuleRow]:
        sizes = ((path, Sizes.of(records)) for path, records in self._sizes.items())
        return [ModuleRow(phase, path, own) for path, own in sizes if own]

    def fault(self, phase: str, batch: Examples) -> Fault:
        text = f"the loss{within(phase)} is not finite."
        if self._first_nan is None:
            return Fault(text)
        module, rows = self._first_nan
        examples = [batch.names[row] for row in rows]
        place = "before the model" if module is None else f"in {describe_module(module)}"
        own = f", for {batch.describe(examples)}" if examples else ""
        return Fault(f"{text} The first NaN arose {place}{own}.", module, examples=examples)
