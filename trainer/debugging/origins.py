"""Follows each NaN and infinity along a tape, from the operation that made it to the results.

One that is masked out on the way reaches no result, and so is never blamed.
"""

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from meshfit.debugging.recording import INFINITE, NAN, PASSING, Kind, Records
from meshfit.debugging.tape import Body, Loop, Operation, Tape
from meshfit.debugging.turns import NO_ROW, Position, Turn

# A set of rows is an integer, with a bit for each row, and the lowest for `NO_ROW`.
_EVERY_ROW = -1
_MOST_ORIGINS = 16
# A mask's infinities go through `exp` or `max`, and are never added up.
_SUMS = ("reduce_sum", "dot_general", "conv_general_dilated", "cumsum")
# They move values about, perhaps to another row.
_SHIFTING = ("slice", "dynamic_slice", "dynamic_update_slice", "pad", "split")
MOVING = (*_SHIFTING, "gather", "select_n")  # They compute no new value.


class Origin(NamedTuple):
    """Where values stopped being finite."""

    operation: Operation | None  # None for an input or a constant that nothing has read yet.
    position: Position = ()
    is_nan: bool = False
    given: str | None = None  # The input that had them, or "" for a constant.
    infinity: "Origin | None" = None  # Of a NaN that was made from a mask's infinities.

    def order(self) -> tuple[object, ...]:
        """Sorts as one device would meet them, whatever was recomputed or cut into parts."""
        if self.operation is None or (source := self.operation.place.source) is None:
            return (0,) if self.operation is None else (3,)
        steps = [*(x for loop, i in self.position for x in (loop.number, i)), source.number]
        return (2, [-x for x in steps]) if self.operation.place.is_backward else (1, steps)


class Trail(NamedTuple):
    """Which rows the values from one origin are in."""

    rows: int
    is_sure: bool = False
    may_be_a_mask: bool = False

    def numbers(self) -> list[int]:
        return [i - 1 for i in range(1, max(self.rows, 0).bit_length()) if self.rows >> i & 1]


Origins = dict[Origin, Trail]


class Faults(NamedTuple):
    """The NaNs and the infinities in one array."""

    nans: Origins
    infinities: Origins
    nan_rows: int = 0
    infinite_rows: int = 0
    turns: Mapping[int, "Faults"] | None = None  # For what a loop has stacked: each turn's own.

    def blamed(self) -> Origins:
        real = {x: trail for x, trail in self.infinities.items() if not trail.may_be_a_mask}
        return self.nans or real or self.infinities


_SOUND = Faults({}, {})


def follow(tape: Tape, records: Records, turn: Turn, names: Sequence[str]) -> list[Faults]:
    """The faults in each result of a tape, whose inputs have these `names`."""
    follower = _Follower(tape, records)
    for number, value in tape.constants.items():
        if tape.types[number].dtype.name.startswith(("float", "bfloat")) and np.isinf(value).any():
            follower.known[number] = _given("", INFINITE)
    codes = (records.get((Kind.FAULTS, x), np.zeros(1)).max() for x in tape.body.inputs)
    results = follower.run(tape.body, list(map(_given, names, codes)), turn)
    codes = (records.get((Kind.FAULTS, x), np.zeros(1)).max() for x in tape.body.outputs)
    # A result's own record decides whether it is faulty, even if the trail to it was lost.
    pairs = zip(results, codes, strict=True)
    return [x if code and x.blamed() else _given("", code) for x, code in pairs]


def _given(name: str, code: int) -> Faults:
    origins = {Origin(None, (), code == NAN, name): Trail(_EVERY_ROW, may_be_a_mask=code != NAN)}
    if code == NAN:
        return Faults(origins, {}, _EVERY_ROW)
    return Faults({}, origins, 0, _EVERY_ROW) if code else _SOUND


class _Follower:
    def __init__(self, tape: Tape, records: Records) -> None:
        self._tape = tape
        self._codes = {n: x for (kind, n), x in records.items() if kind == Kind.FAULTS}
        self._faulty = {n for n, x in self._codes.items() if x.any()}
        self.known: dict[int, Faults] = {}

    def run(self, body: Body, inputs: Sequence[Faults], turn: Turn) -> list[Faults]:
        known = self.known
        known.update(zip(body.inputs, inputs, strict=True))
        for node in body.nodes:
            if isinstance(node, Operation):
                results = self._operation(node, [known.get(x, _SOUND) for x in node.inputs], turn)
            elif isinstance(node, Loop):
                results = self._loop(node, [known.get(x, _SOUND) for x in node.inputs], turn)
            else:
                each = [self.run(branch, [], turn) for branch in node.branches]
                results = [_joined(x) for x in zip(*each, strict=True)]
            known.update(zip(node.outputs, results, strict=True))
        return [known.get(x, _SOUND) for x in body.outputs]

    def _loop(self, loop: Loop, inputs: list[Faults], turn: Turn) -> list[Faults]:
        carry, xs = inputs[: loop.carried], inputs[loop.carried :]
        ys = [dict[int, Faults]() for _ in loop.outputs[loop.carried :]]
        for i, inner in turn.inside(loop):
            own = [x if x.turns is None else x.turns.get(i, _SOUND) for x in xs]
            results = self.run(loop.body, carry + own, inner)
            carry = results[: loop.carried]
            for stacked, y in zip(ys, results[loop.carried :], strict=True):
                stacked.update({} if y is _SOUND else {i: y})
        return carry + [_joined(y.values())._replace(turns=y) if y else _SOUND for y in ys]

    def _operation(self, node: Operation, operands: list[Faults], turn: Turn) -> list[Faults]:
        if node.kind in PASSING or node.kind in ("sharding_constraint", "copy", "name"):
            return operands
        if node.kind.startswith("psum"):  # Each result is the sum of one operand.
            pairs = zip(node.outputs, operands, strict=True)
            return [self._result(node, number, [x], turn) for number, x in pairs]
        return [self._result(node, number, operands, turn) for number in node.outputs]

    def _result(self, node: Operation, number: int, operands: list[Faults], turn: Turn) -> Faults:
        if number not in self._codes:  # It has the operands' values, or it is no float.
            is_float = self._tape.types[number].dtype.name.startswith(("float", "bfloat", "comp"))
            return _joined(operands) if is_float else _SOUND
        if number not in self._faulty or not (codes := self._codes[number][turn.address]).any():
            return _SOUND
        rows = self._tape.rows.get(number) if codes.shape == turn.rows.shape else None
        cells = _Cells(node, turn, codes, rows is not None, bool(rows and rows.is_sure))
        return cells.faults(_joined(operands))


class _Cells(NamedTuple):
    """The record of one result, in one turn."""

    node: Operation
    turn: Turn
    codes: np.ndarray
    has_rows: bool
    is_sure: bool

    def faults(self, given: Faults) -> Faults:
        nan_rows, infinite_rows = self._rows(self.codes == NAN), self._rows(self.codes == INFINITE)
        infinities = self._read(given.infinities)
        if self.node.kind in _SUMS and (infinite_rows or self._new(nan_rows, given.nan_rows)):
            infinities = {x: trail._replace(may_be_a_mask=False) for x, trail in infinities.items()}
        nans = self._narrowed(self._read(given.nans), nan_rows)
        if new := self._new(nan_rows, given.nan_rows):
            real = {x: t for x, t in infinities.items() if not t.may_be_a_mask}
            real = real if new & given.infinite_rows else {}
            masks = (x for x in infinities if x.operation is not self.node)
            mask = min(masks, default=None, key=Origin.order) if new & given.infinite_rows else None
            nans = _merged([nans, self._narrowed(real, new) or self._made(NAN, new, None, mask)])
        # A row's record says NaN even if it has infinities too.
        infinities = self._narrowed(infinities, infinite_rows | nan_rows)
        if new := self._new(infinite_rows, given.infinite_rows | given.nan_rows):
            infinities = _merged([infinities, self._made(INFINITE, new)])
        return Faults(nans, infinities, nan_rows, infinite_rows | nan_rows & given.infinite_rows)

    def _rows(self, cells: np.ndarray) -> int:
        if not self.has_rows:
            return _EVERY_ROW if cells.any() else 0
        return sum(1 << (row - NO_ROW) for row in set(self.turn.rows[cells].tolist()))

    def _new(self, rows: int, given: int) -> int:
        """Those of the faulty `rows` that were sound in the operands."""
        is_by_row = self.has_rows and self.node.kind not in _SHIFTING
        return rows & ~given if is_by_row or not given else 0

    def _made(
        self, code: int, rows: int, given: str | None = None, infinity: Origin | None = None
    ) -> Origins:
        """This operation as an origin. In a pipeline, each stage is at a layer of its own."""
        place, origins = self.node.place, []
        is_fixed = bool(place.source and not place.source.is_learned and not place.is_backward)
        may_be_a_mask = code == INFINITE and (is_fixed or given is not None)
        cells = self.codes >= code
        for lane in np.flatnonzero(cells.any(1)).tolist():
            own = self._rows(cells & (np.arange(len(cells)) == lane)[:, None])
            origin = Origin(self.node, self.turn.position(lane), code == NAN, given, infinity)
            if own & rows:
                origins.append({origin: Trail(own & rows, self.is_sure, may_be_a_mask)})
        return _merged(origins)

    def _read(self, origins: Origins) -> Origins:
        """With this operation as the origin of what was in an input, if it is the first to read."""
        if self.node.place.source is None:
            return origins
        return _merged(
            {x: trail}
            if x.operation
            else self._made(NAN if x.is_nan else INFINITE, _EVERY_ROW, x.given)
            for x, trail in origins.items()
        )

    def _narrowed(self, origins: Origins, rows: int) -> Origins:
        """Of `origins`, those that explain the faulty `rows`."""
        if not (rows and self.is_sure):
            return origins if rows else {}
        every = self._rows(np.ones_like(self.codes, bool))
        kept = {}
        for origin, trail in origins.items():
            if not trail.is_sure and trail.rows & ~rows:  # These rows are the better evidence.
                is_shared = trail.rows == _EVERY_ROW and rows == every and self.codes.size > 1
                trail = trail._replace(rows=0 if is_shared else rows)
            kept[origin] = trail._replace(is_sure=True)
        own = {x: t._replace(rows=t.rows & rows) for x, t in kept.items() if t.rows & rows}
        explained = functools.reduce(operator.or_, (trail.rows for trail in own.values()), 0)
        return own if explained == rows else kept  # Otherwise the rows have been mixed.


def _merged(each: Iterable[Origins]) -> Origins:
    merged: Origins = {}
    for origins in each:
        for origin, new in origins.items():
            old = merged.get(origin, new)
            flags = old.is_sure and new.is_sure, old.may_be_a_mask and new.may_be_a_mask
            merged[origin] = Trail(old.rows | new.rows, *flags)
    if len(merged) <= _MOST_ORIGINS:
        return merged
    first = sorted(merged, key=lambda x: (merged[x].may_be_a_mask, x.order()))[:_MOST_ORIGINS]
    return {origin: merged[origin] for origin in first}


def _joined(each: Iterable[Faults]) -> Faults:
    faulty = [x for x in each if x is not _SOUND]
    if len(faulty) < 2:
        return faulty[0]._replace(turns=None) if faulty else _SOUND
    nans, infinities, nan_rows, infinite_rows, _ = zip(*faulty, strict=True)
    rows = (functools.reduce(operator.or_, x) for x in (nan_rows, infinite_rows))
    return Faults(_merged(nans), _merged(infinities), *rows)
