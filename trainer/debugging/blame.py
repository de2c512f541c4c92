"""Chooses the first fault among those that reached a step's results, and puts it into words."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from meshfit import trees
from meshfit.debugging import turns
from meshfit.debugging.diagnosis import Examples, Fault, Name, describe_module, within
from meshfit.debugging.origins import MOVING, Faults, Origin, Origins
from meshfit.debugging.readings import Lookup
from meshfit.debugging.reordering import Owners
from meshfit.debugging.sources import Source
from meshfit.debugging.tape import Operation, Tape
from meshfit.debugging.turns import NO_ROW, Position


class Results(NamedTuple):
    """What the guard looks at in one phase: as arrays, or as the `Faults` in each."""

    loss: trees.PyTree
    grads: dict[str, trees.PyTree]
    written: dict[str, trees.PyTree]


class Blame(NamedTuple):
    """Words the faults of one run of a tape. `arrays` has the paths of the model's."""

    tape: Tape
    batch: Examples
    arrays: Collection[str]
    lookups: Sequence[Lookup]
    owners: Mapping[Source, Owners]

    def fault(self, phase: str, results: Results) -> Fault | None:
        """The fault in a phase. One in the forward pass comes before one in the gradient."""
        # A running minimum may rightly be infinite.
        written = {name: x.nans for name, x in results.written.items() if x.nans}
        if origins := results.loss.blamed():
            return self._first([origins], phase, "")
        if written:
            aside = f" The loss is finite, but not {next(iter(written))}."
            return self._first(written.values(), phase, aside)
        if found := list(filter(None, map(Faults.blamed, results.grads.values()))):
            return self._first(found, phase, None)
        return None

    def _first(self, each: Iterable[Origins], phase: str, aside: str | None) -> Fault:
        """`aside` ends the text. None says that the fault shows in the gradient alone."""
        pairs = [pair for origins in each for pair in origins.items()]
        origin = min(pairs, key=lambda x: (x[1].may_be_a_mask, x[0].order()))[0]
        value = "NaN" if origin.is_nan else "an infinity"
        if not (origin.operation and (source := origin.operation.place.source)):
            what = f"adding up the loss or its gradient, or an update before it, gave {value}"
            return Fault(f"{what}{within(phase)}. Lower optimizer.learning_rate.")
        # Microbatches of two sizes are traced apart, and so is what is recomputed.
        own = (trail for other, trail in pairs if _identity(other) == _identity(origin))
        examples = self._names(source, (row for trail in own for row in trail.numbers()))
        is_all = len(examples) == len(self.batch.names)
        module = _module(source, origin.position)
        if source.field is not None:
            field = f"the field {source.field!r}" if source.field else "the batch"
            text = f"{field} holds {value}{self._for(examples)}. Mend or drop it in the data."
            return Fault(text, examples=examples)
        if origin.given and origin.given in self.arrays:
            array = turns.numbered(origin.given, origin.position)
            text = (
                f"{array} held {value} before the step began. It was made so, or an earlier update "
                "did it: check its initialiser, the optimizer and after_update."
            )
            owner = array.rpartition("/")[0]
            return Fault(text, owner, source.line, None, () if is_all else examples)
        what, advice = self._deed(origin, origin.operation, source, aside is None)
        if origin.operation.kind == "convert_element_type" and not (origin.is_nan or advice):
            dtype = self.tape.types[origin.operation.outputs[0]].dtype
            what = f"a number was too large for {dtype} (over {float(jnp.finfo(dtype).max):.6g})"
            advice = " Scale the inputs down, or use precision='bfloat16'." * (dtype == "float16")
        elif is_all and not (origin.is_nan or advice) and source.operation not in ("log", "div"):
            advice = " If the weights have grown too large, lower optimizer.learning_rate."
        text = f"{what} {_where(source, origin.position)}{within(phase)}{self._for(examples)}."
        return Fault(text + (aside or "") + advice, module, source.line, source.operation, examples)

    def _deed(
        self, origin: Origin, operation: Operation, source: Source, is_gradient: bool
    ) -> tuple[str, str]:
        """What an operation did, and a sentence more if that needs one."""
        name = source.operation + (f" (in {source.function})" if source.function else "")
        value = "NaN" if origin.is_nan else "an infinity"
        lookups = [x for x in self.lookups if x.operation.place.source is source]
        if origin.is_nan and lookups and operation.kind == "gather":
            return f"{self._out_of_range(lookups)},", ""
        # A derivative may also add operations to the forward pass, for the backward one to use.
        if is_gradient and (operation.place.is_backward or operation.kind != source.operation):
            masked = " If a mask hides it from the loss, mask its input too." * origin.is_nan
            return f"the derivative of {name} gave {value}", f" The loss itself is finite.{masked}"
        advice = ""
        if is_gradient:
            advice = (
                " It is kept out of the loss, as by a mask, but not out of the gradient. Mask or "
                "clip the operation's input too."
            )
        elif (
            (mask := origin.infinity) and mask.operation and (maker := mask.operation.place.source)
        ):
            made = f"the field {maker.field!r}" if maker.field else maker.line or "a constant"
            advice = f" It was given infinities from {made}, as when a whole row is masked."
        if origin.is_nan and operation.kind in MOVING:
            return f"{name} took NaN from a constant", advice
        return f"{name} gave {value}", advice

    def _out_of_range(self, lookups: Sequence[Lookup]) -> str:
        operation = lookups[0].operation
        source, shape = operation.place.source, self.tape.types[operation.inputs[0]].shape
        assert source and operation.equation
        axes = operation.equation.params["dimension_numbers"].start_index_map
        highest = max(x.highest for x in lookups)
        index = f"the index {highest}" if highest else "a negative index"
        size = f"0 to {shape[axes[0]] - 1}" if len(axes) == 1 else f"shape {shape}"
        table = source.table and turns.numbered(source.table, lookups[0].position)
        return (
            f"{index} is out of range for {table or 'the array that it is looked up in'} ({size})"
        )

    def notes(self) -> list[str]:
        """A sentence for each lookup whose indices were out of range, and gave no NaN for it."""
        clamped: dict[tuple[object, ...], list[Lookup]] = {}
        for lookup in self.lookups:
            source, equation = lookup.operation.place.source, lookup.operation.equation
            assert source and equation
            # The other modes are asked for, or give NaN. This one is that of `table[indices]`.
            if equation.params["mode"] == jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS:
                clamped.setdefault((source.module, source.line), []).append(lookup)
        return list(map(self._clamped, clamped.values()))

    def _clamped(self, lookups: Sequence[Lookup]) -> str:
        source = lookups[0].operation.place.source
        assert source
        examples = self._names(source, [row for x in lookups for row in x.rows])
        where = _where(source, lookups[0].position) + self._for(examples)
        return f"Also, {self._out_of_range(lookups)}, {where}. JAX takes the nearest entry instead."

    def _names(self, source: Source, rows: Iterable[int]) -> list[Name]:
        """The examples in some rows of an operation's result. Empty if that cannot be told."""
        own, owners = set(rows) - {NO_ROW}, self.owners.get(source)
        found = {x for row in own for x in (owners[row] if owners else [row])}
        known = sorted(row for row in found if row is not None)
        return [self.batch.names[row] for row in known] if len(known) == len(found) else []

    def _for(self, examples: Sequence[Name]) -> str:
        return f", for {self.batch.describe(examples)}" if examples else ""


def first_fault(blame: Blame, by_phase: Mapping[str, Results]) -> Fault | None:
    return next(filter(None, map(blame.fault, by_phase, by_phase.values())), None)


def _identity(origin: Origin) -> tuple[object, ...]:
    source = origin.operation.place.source if origin.operation else None
    if source is None:
        return ()
    return _module(source, origin.position), source.line, source.operation, source.field


def _module(source: Source, position: Position) -> str | None:
    return None if source.module is None else turns.numbered(source.module, position)


def _where(source: Source, position: Position) -> str:
    module = _module(source, position)
    place = "in the loss" if module is None else f"in {describe_module(module)}"
    return f"{place}, at {source.line}" if source.line else place
