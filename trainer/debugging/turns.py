"""Follows a tape's loops on the host: which rows, and which layer, each turn worked on."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from meshfit import trees
from meshfit.debugging.sources import Source
from meshfit.debugging.tape import Body, Loop, Operation, bodies

NO_ROW = -1  # Where a stage of a pipeline is idle, or works on padding.
# For each loop around an operation, but those over microbatches: its source and its turn.
Position = tuple[tuple[Source, int], ...]


class Turn(NamedTuple):
    """One run of a body of the tape."""

    rows: np.ndarray  # The numbers in the batch of the rows in hand, with the axes (lane, row).
    address: tuple[int, ...] = ()  # Where it is in the records.
    # As in `Position`, and how many turns further on each next lane is.
    loops: tuple[tuple[Source, int, int], ...] = ()
    is_staged: bool = False  # In a pipeline, and not yet in its loop over a stage's layers.

    def inside(self, loop: Loop) -> Iterator[tuple[int, "Turn"]]:
        """The turns of a loop in the order that they ran, each with its number."""
        length = loop.equation.params["length"]
        for i in range(length)[:: -1 if loop.equation.params["reverse"] else 1]:
            turn = self._replace(address=(*self.address, i))
            if loop.turns:
                rows = self._rows_of(loop, i)
                turn = turn._replace(rows=rows, is_staged=loop.turns.stages > 1)
            elif loop.source:
                is_layers = self.is_staged and loop.source.stack is not None
                loops = (*self.loops, (loop.source, i, length * is_layers))
                turn = turn._replace(loops=loops, is_staged=self.is_staged and not is_layers)
            yield i, turn

    def _rows_of(self, loop: Loop, i: int) -> np.ndarray:
        assert loop.turns
        count, size, first, stages, whole = loop.turns
        numbers = first + i - np.arange(stages)[:, None]
        places = numbers + count * np.arange(size)
        if stages == 1:
            return self.rows.take(places[0], axis=1, mode="clip")
        # A stack may have been given several rows for each example.
        rows = self.rows[0].take(places * self.rows.shape[1] // whole, mode="clip")
        return np.where((numbers >= 0) & (numbers < count) & (places < whole), rows, NO_ROW)

    def position(self, lane: int) -> Position:
        return tuple((loop, i + lane * stride) for loop, i, stride in self.loops)


def layers_of(module: str, position: Position) -> list[tuple[str, int]]:
    """The stacks that a module is in, from the outermost, each with the number of its layer."""
    stacks = ((loop.stack, i) for loop, i in position if loop.stack is not None)
    return [(stack, i) for stack, i in stacks if is_within(module, stack)]


def numbered(module: str, position: Position) -> str:
    """A module's path with its layers' numbers in it, as "blocks/2/up" for "blocks/up"."""
    for stack, i in reversed(layers_of(module, position)):
        module = trees.path_of(stack, str(i), module[len(stack) :].lstrip("/"))
    return module


def is_within(path: str, module: str) -> bool:
    return path == module or trees.is_in(module, path)


def runs(body: Body, turn: Turn) -> Iterator[tuple[Operation, Turn]]:
    """Each operation, as often as it ran. A branch that was not taken has records of zeros."""
    for node in body.nodes:
        if isinstance(node, Operation):
            yield node, turn
        for own in (x for _, x in turn.inside(node)) if isinstance(node, Loop) else [turn]:
            for inner in bodies(node):
                yield from runs(inner, own)
