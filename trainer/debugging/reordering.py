"""Finds which examples each row holds, in a loss that reorders the batch's rows, as mixup does."""

import numpy as np

from meshfit.debugging.recording import Kind, Records
from meshfit.debugging.sources import Source
from meshfit.debugging.tape import Body, Loop, Operation, Tape, bodies, moved_axis

# For each row, the batch's rows that went into it. A None among them could be any.
Owners = tuple[frozenset[int | None], ...]


def owners_by_source(tape: Tape, records: Records, rows: int) -> dict[Source, Owners]:
    """The owners of the rows that each operation works on, where those are not in order."""
    in_order: Owners = tuple(frozenset([row]) for row in range(rows))
    # Only what comes from the batch has owners. Weights of 1 for each row, or dropout, have none.
    known, found = dict[int, Owners](), dict[Source, Owners]()

    def joined(numbers: list[int]) -> Owners | None:
        each = {id(known[x]): known[x] for x in numbers if x in known}
        if len(each) < 2:
            return next(iter(each.values()), None)
        return tuple(frozenset().union(*own) for own in zip(*each.values(), strict=True))

    def moved(operation: Operation) -> Owners:
        before, order = known.get(operation.inputs[0], in_order), None
        if operation.kind == "rev":
            order = np.arange(rows)[::-1]
        elif (Kind.ORDER, operation.outputs[0]) in records:
            order = records[Kind.ORDER, operation.outputs[0]]
        if order is None or order.size != rows:
            return (frozenset([None]),) * rows
        return tuple(before[row] for row in order.ravel().clip(0, rows - 1))

    def pass_on(old: list[int], new: list[int]) -> None:
        known.update((b, known[a]) for a, b in zip(old, new, strict=True) if a in known)

    def read(body: Body) -> None:
        for node in body.nodes:
            for inner in bodies(node):
                if isinstance(node, Loop):
                    pass_on(node.inputs, inner.inputs)
                read(inner)
                pass_on(inner.outputs, node.outputs)
            if isinstance(node, Operation) and (source := node.place.source):
                if node.place.is_backward or node.place.is_recomputed:
                    continue
                is_moving = moved_axis(node, tape.rows) is not None
                owners = moved(node) if is_moving else joined(node.inputs)
                if owners := in_order if source.field is not None else owners:
                    found.update({} if owners is in_order else {source: owners})
                    # A sum over the batch has no rows, and neither has a mean that it gives.
                    keeps_rows = is_moving or node.kind not in ("reduce_sum", "dot_general")
                    known.update((x, owners) for x in node.outputs if keeps_rows or x in tape.rows)

    read(tape.body)
    return found
