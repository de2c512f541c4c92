"""Reads a step's records for its table of modules, its examples' losses and its lookups."""

import collections
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from meshfit import trees
from meshfit.debugging import turns
from meshfit.debugging.diagnosis import ModuleRow, Sizes
from meshfit.debugging.recording import Kind, Records
from meshfit.debugging.reordering import owners_by_source
from meshfit.debugging.sources import Source
from meshfit.debugging.tape import Body, Loop, Operation, Tape, bodies
from meshfit.debugging.turns import NO_ROW, Position, Turn


class Lookup(NamedTuple):
    """The indices of a lookup that were out of range. `highest` is 0 if all are below it."""

    operation: Operation
    position: Position
    highest: int
    rows: list[int]


class Readings:
    """The records of one run of a tape, whose cotangents were multiplied by `scale`."""

    def __init__(self, tape: Tape, records: Records, turn: Turn, scale: float) -> None:
        self.owners = owners_by_source(tape, records, turn.rows.size)
        self._tape, self._rows, self._scale = tape, turn.rows.size, scale
        self._found = collections.defaultdict[int, list[tuple[Operation, Turn, np.ndarray]]](list)
        kinds = {n: kind for kind, n in records if kind not in (Kind.FAULTS, Kind.ORDER)}
        for operation, own in turns.runs(tape.body, turn):
            if operation.outputs and (kind := kinds.get(number := operation.outputs[0])):
                self._found[kind].append((operation, own, records[kind, number][own.address]))

    def _of(self, kind: Kind, phase: str) -> Iterator[tuple[Source, Operation, Turn, np.ndarray]]:
        for operation, turn, record in self._found[kind]:
            if (source := operation.place.source) and source.phase == phase:
                yield source, operation, turn, record

    def modules(self, phase: str, norms: Mapping[str, np.ndarray]) -> list[ModuleRow]:
        """A row for each module that was called. `norms` has each gradient's, by layer."""
        sizes: dict[str, tuple[list[np.ndarray], list[np.ndarray]]] = {}
        layers: dict[str, tuple[str, list[tuple[str, int]]]] = {}
        for source, operation, turn, record in self._of(Kind.SIZES, phase):
            for lane in range(len(record)):
                if len(record) < len(turn.rows) or (turn.rows[lane] != NO_ROW).any():
                    module, position = source.module or "", turn.position(lane)
                    path = turns.numbered(module, position)
                    layers[path] = module, turns.layers_of(module, position)
                    sizes.setdefault(path, ([], []))[operation.place.is_backward].append(
                        record[[lane]]
                    )
        return [
            ModuleRow(phase, path, output, Sizes.of(back, self._scale), _norm(norms, *layers[path]))
            for path, (forth, back) in _in_order(sizes).items()
            if (output := Sizes.of(forth))
        ]

    def losses(self, phase: str) -> np.ndarray | None:
        """Each row's share of the loss, times the rows. None unless the loss is a sum over rows.

        The share is what the row adds to each last sum over the batch, times that sum's cotangent.
        """
        cotangents = {(s, t.address): x for s, _, t, x in self._of(Kind.COTANGENT, phase)}
        spread, found = _spread_over_rows(self._tape), dict[bool, np.ndarray]()
        for source, operation, turn, sums in self._of(Kind.SUMS, phase):
            cotangent = cotangents.get((source, turn.address))
            is_last = operation.outputs[0] not in spread and sums.shape == turn.rows.shape
            if cotangent is not None and is_last:
                own = found.setdefault(source.module is None, np.zeros(self._rows))
                with np.errstate(all="ignore"):
                    shares = sums.astype(float) * cotangent * self._rows / self._scale
                    owners = self.owners.get(source)
                    for row, share in zip(turn.rows.flat, shares.flat, strict=True):
                        # Examples that are mixed in a row share its loss.
                        for example in (mixed := owners[row] if owners else {row}):
                            if example is None:
                                return None
                            own[example] += share / len(mixed)
        if len(found) == 2:  # The model adds a term of its own.
            return found[True] + found[False]
        return next(iter(found.values()), None)

    def lookups(self) -> Iterator[Lookup]:
        for operation, turn, record in self._found[Kind.INDICES]:
            for lane in np.flatnonzero(record[:, 1:].any(1)).tolist():
                has_rows = record[:, 1:].shape == turn.rows.shape
                has_rows &= operation.inputs[1] in self._tape.rows
                rows = turn.rows[lane][record[lane, 1:] > 0].tolist() if has_rows else []
                yield Lookup(operation, turn.position(lane), int(record[lane, 0]), rows)


def _in_order(by_path: Mapping[str, trees.PyTree]) -> dict[str, trees.PyTree]:
    """Sorted as the modules returned, whichever stage or microbatch came first."""
    first: dict[tuple[str, ...], int] = {}
    for path in by_path:
        keys = tuple(path.split("/"))
        for depth in range(len(keys)):
            first.setdefault(keys[: depth + 1], len(first))

    def place(path: str) -> list[float]:
        keys = tuple(path.split("/")) if path else ()
        own = (int(x) if x.isdecimal() else first[keys[: i + 1]] for i, x in enumerate(keys))
        return [*own, math.inf]

    return {path: by_path[path] for path in sorted(by_path, key=place)}


def _norm(
    norms: Mapping[str, np.ndarray], module: str, layers: list[tuple[str, int]]
) -> float | None:
    index = tuple(i for _, i in layers)
    own = [x[index[: x.ndim]] for name, x in norms.items() if trees.is_in(module, name)]
    return math.sqrt(sum(np.square(x, dtype=float).sum() for x in own)) if own else None


def _spread_over_rows(tape: Tape) -> set[int]:
    """The arrays that the forward pass turns into rows again, as it does a batch's mean."""
    spread: set[int] = set()

    def mark(inner: list[int], outer: list[int], is_marked: Callable[[int], bool]) -> None:
        spread.update(a for a, b in zip(inner, outer, strict=True) if is_marked(b))

    def read(body: Body) -> None:
        for node in reversed(body.nodes):
            for inner in bodies(node):
                mark(inner.outputs, node.outputs, spread.__contains__)
                read(inner)
                if isinstance(node, Loop):
                    mark(node.inputs, inner.inputs, spread.__contains__)
            if isinstance(node, Operation) and node.place.source and not node.place.is_backward:
                rows = (tape.rows.get(x) for x in node.outputs)
                if any(x and x.axis is not None for x in rows) or spread.intersection(node.outputs):
                    spread.update(node.inputs)

    read(tape.body)
    return spread
