"""Takes a step's gradients again, on the same devices and in the same way, with every operation
recorded. It changes nothing."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from meshfit import trees
from meshfit.debugging import origins, recording
from meshfit.debugging.blame import Blame, Results, first_fault
from meshfit.debugging.diagnosis import Diagnosis, Examples
from meshfit.debugging.readings import Readings
from meshfit.debugging.sources import Sources
from meshfit.debugging.tape import Tape
from meshfit.debugging.turns import Turn
from meshfit.metrics.totals import Tally, Totals
from meshfit.model.spec import Arrays
from meshfit.model.state import State
from meshfit.step.gradients import Gradients, normalise
from meshfit.step.objective import Inputs, Objective
from meshfit.step.phases import PhaseSpec
from meshfit.step.program import Program
from meshfit.step.random_keys import Purpose, random_key
from meshfit.step.routes import example_in
from meshfit.step.step import Step
from meshfit.step.update import Changes


class _Labelled(Objective):
    """An objective whose observer is a `Sources`, which labels the operations of its loss."""

    def loss(self, arrays: Arrays, inputs: Inputs) -> tuple[Tally, Arrays]:
        assert isinstance(self.observer, Sources)
        return self.observer.call_labelled(self.phase, self._loss_alone, arrays, inputs)

    def _loss_alone(self, arrays: Arrays, inputs: Inputs) -> tuple[Tally, Arrays]:
        """Without the other metrics, whose NaNs would share an array with the loss's totals."""
        (totals, _, sums, weights), written = super().loss(arrays, inputs)
        own = Totals(jnp.stack([sums, weights], axis=1).ravel(), totals.entries[:1])
        return Tally(own, {}, sums, weights), written


@dataclasses.dataclass(frozen=True, eq=False)
class _Watched(Step):
    """A step that keeps each phase's results. An optimizer's line search takes more gradients."""

    results: dict[str, Results] = dataclasses.field(default_factory=dict)

    def gradients(self, phase: PhaseSpec, *args: Any) -> Gradients:
        found = super().gradients(phase, *args)
        loss = normalise(*found.totals.terms.T)
        written = {n: x for n, x in found.written.items() if jnp.issubdtype(x.dtype, jnp.inexact)}
        self.results.setdefault(phase.name, Results(loss, found.grads, written))
        return found


class _Found(NamedTuple):
    """What the devices send back."""

    losses: dict[str, jax.Array]
    norms: dict[str, Arrays]  # By phase and parameter, the norm of each layer's gradient.
    stacks: recording.Stacks


class Replay:
    """Step `number`, from `state` and a block of one batch. Making it traces the user's code."""

    def __init__(self, program: Program, state: State, block: trees.Batch, number: int) -> None:
        self._program, self._state, self._block = program, state, block
        self._step, self._number = program.step(example_in(block)), number
        self._phases = [x for x in program.phases if self._number % x.every == 0]
        self._function = self._step.strategy.compile(self._run, program.shardings, donate=False)
        self.lowered: jax.stages.Lowered = self._function.lower(state, block, None)

    # On the devices.

    def _run(self, state: State, block: trees.Batch, extra: None) -> tuple[None, _Found]:
        given = trees.fetched(state), jax.tree.map(lambda x: x[:, 0], block)
        self._tape, self._structure = self._trace(self._step, given)
        self._tape.find_rows(self._larger(given))
        state_names = [name.partition("/")[2] for name in trees.named(state)]
        self._names = state_names + [""] * len(jax.tree.leaves(block))
        leaves, stacks = recording.run(self._tape, jax.tree.leaves(given))
        results: dict[str, Results] = jax.tree.unflatten(self._structure, leaves)
        return None, _Found(
            {phase: x.loss for phase, x in results.items()},
            {phase: trees.map_named(self._norms, x.grads) for phase, x in results.items()},
            jax.tree.map(lambda x: self._step.strategy.gather(x[None]), stacks),
        )

    def _trace(self, step: Step, given: tuple[State, trees.Batch]) -> tuple[Tape, Any]:
        """The tape from `given` to each phase's `Results`, and the structure of those."""
        sources = Sources(self._program.spec.parameters)
        objective = dataclasses.replace(_Labelled(**vars(step.objective)), observer=sources)
        watched = dataclasses.replace(_Watched(**vars(step)), objective=objective)

        def take(state: State, shards: trees.Batch) -> dict[str, Results]:
            key, done = random_key(objective.config.seed, Purpose.TRAIN, state.step), Changes.of({})
            for phase in self._phases:
                pending, _ = watched.attempt(phase, state, done, shards, key)
                if phase is not self._phases[-1]:
                    done = done.then(pending(state))
            return watched.results

        trace = functools.partial(jax.make_jaxpr(take, return_shape=True), *given)
        traced, shapes = objective.methods.run(trace)
        rows = step.route.rows // (step.strategy.shards if step.route.is_mapped else 1)
        return Tape(traced, sources, rows, step.route.accumulates), jax.tree.structure(shapes)

    def _larger(self, given: tuple[State, trees.Batch]) -> Tape | None:
        """The tape for a batch with more rows, which divides as this one does."""
        step, config = self._step, self._program.config
        more = config.microbatches * step.objective.site.axes.stages.width
        route = dataclasses.replace(step.route, rows=step.route.rows + more * step.strategy.shards)
        shards = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((len(x), x.shape[1] + more, *x.shape[2:]), x.dtype),
            given[1],
        )
        try:
            return self._trace(dataclasses.replace(step, route=route), (given[0], shards))[0]
        except Exception:  # The user's code may raise anything, and owes us no other size.
            return None

    def _norms(self, name: str, grad: jax.Array) -> jax.Array:
        # Under Flax's own scan, a first axis may be layers though no `Stack` says so.
        layers = min(grad.ndim, max(self._program.spec.slots[name].stacked_axes, 1))
        values, axes = jnp.abs(grad).astype(jnp.float32), tuple(range(layers, grad.ndim))
        largest = jnp.nan_to_num(values.max(initial=1e-30), nan=1, posinf=1)
        return largest * jnp.sqrt(jnp.square(values / largest).sum(axes))

    # On the host.

    def diagnose(self, batch: Examples) -> Diagnosis:
        """Runs the step, which compiles it unless `lowered` has been compiled."""
        is_scaled = self._program.config.precision == "float16"
        scale = float(self._state.loss_scale) if is_scaled else 1
        found = self._diagnose(self._state, batch, scale)
        if found.ok or scale <= 1 or not np.isfinite(list(found.losses.values())).all():
            return found
        one = self._program.replicate(np.float32(1))
        unscaled = self._diagnose(dataclasses.replace(self._state, loss_scale=one), batch, 1)
        note = (
            f"Its gradient overflows float16 at the loss scale of {scale:,.0f}, so training skips "
            "the step and halves the scale. These figures are for a scale of 1."
        )
        notes = [note, *unscaled.notes] if unscaled.ok else unscaled.notes
        return dataclasses.replace(unscaled, notes=notes)

    def _diagnose(self, state: State, batch: Examples, scale: float) -> Diagnosis:
        found = jax.device_get(self._function(state, self._block, None)[1])
        route, tape = self._step.route, self._tape
        lanes = self._step.strategy.shards if route.is_mapped else 1
        turn = Turn(np.arange(route.rows).reshape(lanes, -1))
        records = recording.unpack(found.stacks)
        readings = Readings(tape, records, turn, scale)
        faults = self._structure.unflatten(origins.follow(tape, records, turn, self._names))
        lookups = list(readings.lookups())
        blame = Blame(tape, batch, self._program.spec.slots, lookups, readings.owners)
        phases = [phase.name for phase in self._phases]
        return Diagnosis(
            self._number,
            batch,
            first_fault(blame, {phase: faults[phase] for phase in phases}),
            {phase: float(found.losses[phase]) for phase in phases},
            [row for phase in phases for row in readings.modules(phase, found.norms[phase])],
            {
                phase: [(batch.names[i], float(losses[i])) for i in _from_the_largest(losses)]
                for phase in phases
                if (losses := readings.losses(phase)) is not None
            },
            blame.notes(),
        )


def _from_the_largest(losses: np.ndarray) -> list[int]:
    return np.argsort(-np.nan_to_num(losses, nan=np.inf), kind="stable").tolist()
