"""Finds a (rows, 1) array that is broadcast against a (rows,) one, which pairs up all the rows.

NumPy's rule lifts the vector to (1, rows), just as `v[None]` does. But then the lift and the
operation come from one call of `jax.numpy`, and so have one traceback.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from meshfit.step import jaxprs
from meshfit.step.jaxprs import AnyJaxpr, Atom

_RESHAPES = ("broadcast_in_dim", "reshape")


class Broadcast(NamedTuple):
    line: str  # "file:number", in the user's code.
    size: int  # The length of both arrays.

    def describe(self) -> str:
        n = self.size
        return (
            f"{self.line} broadcasts an array of shape ({n}, 1) against one of shape ({n},), which "
            f"gives ({n}, {n}): every row is paired with every other, and not only with its own. "
            "Give both one shape, as with x[:, 0]. If all pairs are meant, write y[None, :]."
        )


def find(body: AnyJaxpr, rows: int, calls: Sequence[JaxprEqn] = ()) -> Iterator[Broadcast]:
    """Each such broadcast whose length is a multiple of `rows`, unless it looks deliberate."""
    makers: dict[int, JaxprEqn] = {}
    # By the id of a square array, the broadcasts behind it. It has None if a matmul is.
    behind: dict[int, set[Broadcast | None]] = {}
    found: dict[Broadcast, None] = {}
    meant: set[Broadcast | None] = set()
    for equation in jaxprs.opened(body)[0].eqns:
        origins = set().union(*(behind.get(id(v), ()) for v in equation.invars))
        if pair := _column_and_vector(equation, makers):
            size, line = _shape(pair[1])[0], jaxprs.users_line([*calls, equation])
            if line and size % rows == 0 and not _is_deliberate(*pair, line, makers, calls):
                found[broadcast := Broadcast(line, size)] = None
                origins.add(broadcast)
        elif equation.primitive.name == "dot_general":
            origins = {None}
        else:
            for inner in jaxprs.bodies(equation):
                yield from find(inner, rows, [*calls, equation])
        if None in origins:  # As in the distances |x|² + |y|² - 2 x @ y.T.
            meant |= origins
        for result in equation.outvars:
            makers[id(result)] = equation
            if origins and len(shape := _shape(result)) == 2 and shape[0] == shape[1]:
                behind[id(result)] = origins
    yield from (broadcast for broadcast in found if broadcast not in meant)


def _shape(atom: Atom) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def _column_and_vector(equation: JaxprEqn, makers: dict[int, JaxprEqn]) -> tuple[Atom, Atom] | None:
    """The (n, 1) and the (n,) array that an equation makes an (n, n) one of, by NumPy's rule."""
    shape = _shape(equation.outvars[0]) if len(equation.outvars) == 1 else ()
    if len(shape) != 2 or not 1 < (n := shape[0]) == shape[1]:
        return None
    operands = {_shape(v): v for v in equation.invars}
    if (n, 1) not in operands or shape in operands:
        return None
    if (n,) in operands and equation.params.get("name") == "_where":
        return operands[n, 1], operands[n,]
    lift = makers.get(id(operands.get((1, n))))
    if lift and _reshapes_a_vector(lift) and _are_of_one_call(lift, equation):
        return operands[n, 1], lift.invars[0]
    return None


def _reshapes_a_vector(equation: JaxprEqn) -> bool:
    return equation.primitive.name in _RESHAPES and len(_shape(equation.invars[0])) == 1


def _are_of_one_call(a: JaxprEqn, b: JaxprEqn) -> bool:
    return a.source_info.traceback == b.source_info.traceback


def _is_deliberate(
    column: Atom, vector: Atom, line: str, makers: dict[int, JaxprEqn], calls: Sequence[JaxprEqn]
) -> bool:
    """Whether the column was made on that line, as in `a[:, None] - b`, or from the vector."""
    maker = makers.get(id(column))
    if not (maker and _reshapes_a_vector(maker)):
        return False
    before = makers.get(id(maker.invars[0]))
    keeps_dims = before is not None and _are_of_one_call(before, maker)
    is_on_the_line = jaxprs.users_line([*calls, maker]) == line
    return maker.invars[0] is vector or (is_on_the_line and not keeps_dims)
