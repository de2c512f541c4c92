"""The JAX primitives that are known to keep rows apart, and along which axes each does.

A primitive that is not listed here is taken to mix everything that it is given.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from meshfit.step import jaxprs
from meshfit.step.microbatches import RowAxis


class Dimension(NamedTuple):
    """One index of an equation, as in an einsum: its axis in each operand and in each result.

    Position i of the results depends on position i of those operands alone. If no result has the
    index, the equation sums over it.
    """

    operands: tuple[int | None, ...]
    results: tuple[int | None, ...]

    @property
    def is_summed(self) -> bool:
        return all(axis is None for axis in self.results)


class Passage(NamedTuple):
    """How the batch's rows go through an equation."""

    dimension: Dimension
    operands_inner: int  # `RowAxis.inner`, in the operands and in the results.
    results_inner: int

    @property
    def operands(self) -> list[RowAxis | None]:
        return _row_axes(self.dimension.operands, self.operands_inner)

    @property
    def results(self) -> list[RowAxis | None]:
        return _row_axes(self.dimension.results, self.results_inner)


def _row_axes(axes: Sequence[int | None], inner: int) -> list[RowAxis | None]:
    return [None if axis is None else RowAxis(axis, inner) for axis in axes]


def follow(equation: JaxprEqn, operand: int, where: RowAxis, rows: int) -> Passage | None:
    """Where the `rows` rows of one operand end up. None if the equation may mix them."""
    name = equation.primitive.name
    if name == "reshape":
        return _through_reshape(equation, where, rows)
    if name in ("concatenate", "slice", "split") and _joins_batches(equation, where, rows):
        return Passage(_same_axis(equation, where.axis), where.inner, where.inner)
    for dimension in RULES[name](equation) if name in RULES else ():
        if dimension.operands[operand] == where.axis:
            return Passage(dimension, where.inner, where.inner)
    return None


def resized(equation: JaxprEqn, dimension: Dimension, rows: int, to: int) -> dict[str, Any]:
    """The params of an equation that has `rows` rows along `dimension`, if it had `to` rows."""
    name, params = equation.primitive.name, dict(equation.params)

    def scale(key: str, axis: int | None) -> None:
        if axis is not None:
            sizes = enumerate(params[key])
            params[key] = tuple(n // rows * to if i == axis else n for i, n in sizes)

    if name in ("broadcast_in_dim", "reshape"):
        scale("new_sizes" if name == "reshape" else "shape", dimension.results[0])
    elif name == "slice":
        scale("start_indices", dimension.operands[0])
        scale("limit_indices", dimension.operands[0])
    elif name == "split" and params["axis"] == dimension.operands[0]:
        params["sizes"] = tuple(n // rows * to for n in params["sizes"])
    elif name == "dynamic_slice" or (name == "gather" and dimension.operands[1] is None):
        scale("slice_sizes", dimension.operands[0])
    return params


def _shape(equation: JaxprEqn, operand: int = 0) -> tuple[int, ...]:
    return jaxprs.aval(equation.invars[operand]).shape


def _result_shape(equation: JaxprEqn) -> tuple[int, ...]:
    return jaxprs.aval(equation.outvars[0]).shape


def _through_reshape(equation: JaxprEqn, where: RowAxis, rows: int) -> Passage | None:
    """Finds the rows in a reshape's result, by their stride, which a reshape keeps."""
    if equation.params["dimensions"] is not None:
        return None
    stride = where.inner * math.prod(_shape(equation)[where.axis + 1 :])
    shape = _result_shape(equation)
    for axis, size in enumerate(shape if stride else ()):
        inner, rest = divmod(stride, math.prod(shape[axis + 1 :]))
        if not rest and size % (inner * rows) == 0:
            return Passage(Dimension((where.axis,), (axis,)), where.inner, inner)
    return None


def _joins_batches(equation: JaxprEqn, where: RowAxis, rows: int) -> bool:
    """Whether `equation` stacks whole batches along the rows' axis, or takes such a stack apart."""
    params, axis = equation.params, where.axis
    if equation.primitive.name == "slice":
        is_along = not params["strides"] or params["strides"][axis] == 1
        cuts = [params["start_indices"][axis], params["limit_indices"][axis]]
    elif equation.primitive.name == "split":
        is_along, cuts = params["axis"] == axis, params["sizes"]
    else:
        is_along = params["dimension"] == axis
        cuts = [_shape(equation, i)[axis] for i in range(len(equation.invars))]
    return is_along and all(cut % (rows * where.inner) == 0 for cut in cuts)


def _same_axis(equation: JaxprEqn, axis: int) -> Dimension:
    """The dimension at `axis` of all results, and of the operands not broadcast along it."""
    shapes = [_shape(equation, i) for i in range(len(equation.invars))]
    operands = (axis if shape[axis:] and shape[axis] != 1 else None for shape in shapes)
    return Dimension(tuple(operands), (axis,) * len(equation.outvars))


Rule = Callable[[JaxprEqn], Iterator[Dimension]]


def _all_axes(but: Callable[[JaxprEqn, int], bool] = lambda equation, axis: False) -> Rule:
    """The rule for a primitive whose operands and results have their axes in the same places."""

    def rule(equation: JaxprEqn) -> Iterator[Dimension]:
        axes = range(len(_result_shape(equation)))
        return (_same_axis(equation, axis) for axis in axes if not but(equation, axis))

    return rule


def _but_param(key: str) -> Rule:
    return _all_axes(lambda equation, axis: axis == equation.params[key])


def _leading_axes(last: Callable[[JaxprEqn], int]) -> Rule:
    """The rule for a primitive that works on its first operand's `last` axes and maps the rest."""

    def rule(equation: JaxprEqn) -> Iterator[Dimension]:
        axes = range(len(_shape(equation)) - last(equation))
        return (_same_axis(equation, axis) for axis in axes)

    return rule


def _without(key: str, is_sum: bool = False) -> Rule:
    """The rule for a primitive that removes the axes named by its param `key`."""

    def rule(equation: JaxprEqn) -> Iterator[Dimension]:
        named = equation.params[key]
        gone = [named] if isinstance(named, int) else named
        kept = [axis for axis in range(len(_shape(equation))) if axis not in gone]
        yield from (Dimension((a,), (i,) * len(equation.outvars)) for i, a in enumerate(kept))
        yield from (Dimension((axis,), (None,)) for axis in gone if is_sum)

    return rule


def _stack(equation: JaxprEqn) -> Iterator[Dimension]:
    for axis in range(len(_shape(equation))):
        yield Dimension((axis,) * len(equation.invars), (axis + (axis >= equation.params["axis"]),))


def _reordered(key: str, is_inverse: bool) -> Rule:
    def rule(equation: JaxprEqn) -> Iterator[Dimension]:
        for pair in enumerate(equation.params[key]):
            operand, result = pair[::-1] if is_inverse else pair
            yield Dimension((operand,), (result,))

    return rule


def _dot_general(equation: JaxprEqn) -> Iterator[Dimension]:
    summed, batched = equation.params["dimension_numbers"]
    left, right = (
        [axis for axis in range(len(_shape(equation, i))) if axis not in (*summed[i], *batched[i])]
        for i in (0, 1)
    )
    kept = [*zip(*batched, strict=True), *((a, None) for a in left), *((None, a) for a in right)]
    yield from (Dimension(operands, (axis,)) for axis, operands in enumerate(kept))
    yield from (Dimension(operands, (None,)) for operands in zip(*summed, strict=True))


def _convolution(equation: JaxprEqn) -> Iterator[Dimension]:
    numbers = equation.params["dimension_numbers"]
    if equation.params["batch_group_count"] == 1:
        yield Dimension((numbers.lhs_spec[0], None), (numbers.out_spec[0],))


def _has_window(equation: JaxprEqn, axis: int) -> bool:
    keys = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")
    sizes = {equation.params[key][axis] for key in keys if key in equation.params}
    return sizes != {1} or any(equation.params["padding"][axis])


def _is_cut(equation: JaxprEqn, axis: int) -> bool:
    """Whether a slice, or the update of one, is less than the whole axis."""
    is_update = equation.primitive.name == "dynamic_update_slice"
    part = _shape(equation, 1) if is_update else _result_shape(equation)
    return part[axis] != _shape(equation)[axis]


def _lookups(
    equation: JaxprEqn, window: Sequence[int], dropped: Sequence[int], shape: Sequence[int]
) -> Iterator[tuple[int | None, int | None, int]]:
    """Pairs each axis of a gather's result, or of a scatter's updates, with the table's and the
    indices'. Those have that `shape`, and `window` are their axes that come from the table."""
    numbers, is_gather = equation.params["dimension_numbers"], equation.primitive.name == "gather"
    mapped = (
        numbers.start_indices_batching_dims if is_gather else numbers.scatter_indices_batching_dims
    )
    table = dict(zip(mapped, numbers.operand_batching_dims, strict=True))
    for index, axis in enumerate(a for a in range(len(shape)) if a not in window):
        yield table.get(index), index, axis
    indexed = numbers.start_index_map if is_gather else numbers.scatter_dims_to_operand_dims
    sizes = _shape(equation)
    kept = (a for a in range(len(sizes)) if a not in (*dropped, *numbers.operand_batching_dims))
    for own, axis in zip(kept, window, strict=True):
        if own not in indexed and shape[axis] == sizes[own]:
            yield own, None, axis


def _gather(equation: JaxprEqn) -> Iterator[Dimension]:
    numbers = equation.params["dimension_numbers"]
    window, dropped = numbers.offset_dims, numbers.collapsed_slice_dims
    for table, indices, result in _lookups(equation, window, dropped, _result_shape(equation)):
        yield Dimension((table, indices), (result,))


def _scatter(equation: JaxprEqn) -> Iterator[Dimension]:
    numbers = equation.params["dimension_numbers"]
    window, dropped = numbers.update_window_dims, numbers.inserted_window_dims
    for table, indices, updates in _lookups(equation, window, dropped, _shape(equation, 2)):
        if table is not None or equation.primitive.name == "scatter-add":
            yield Dimension((table, indices, updates), (table,))


ELEMENTWISE = (
    *("abs", "acos", "acosh", "add", "add_any", "and", "asin", "asinh", "atan", "atan2", "atanh"),
    *("bessel_i0e", "bessel_i1e", "cbrt", "ceil", "clamp", "clz", "complex", "conj", "copy", "cos"),
    *("convert_element_type", "cosh", "digamma", "div", "eq", "erf", "erf_inv", "erfc", "exp"),
    *("exp2", "expm1", "floor", "ge", "gt", "igamma", "igammac", "imag", "integer_pow", "le"),
    *("is_finite", "lgamma", "log", "log1p", "logistic", "lt", "max", "min", "mul", "name", "ne"),
    *("neg", "nextafter", "not", "or", "polygamma", "population_count", "pow", "random_fold_in"),
    *("real", "reduce_precision", "rem", "round", "rsqrt", "select_n", "sign"),
    *("sharding_constraint", "shift_left", "shift_right_arithmetic", "shift_right_logical", "sin"),
    *("sinh", "sqrt", "square", "stop_gradient", "sub", "tan", "tanh", "xor"),
    *("log2", "one_minus_square", "polynomial", "fma", "fmuladd", "zeta"),
)
_REDUCTIONS = ("reduce_max", "reduce_min", "reduce_prod", "reduce_and", "reduce_or", "reduce_xor")
_WINDOWS = ("reduce_window_sum", "reduce_window_max", "reduce_window_min", "select_and_scatter_add")
_MATRICES = ("cholesky", "eigh", "lu", "qr", "svd", "triangular_solve")

RULES: dict[str, Rule] = {
    **dict.fromkeys(ELEMENTWISE, _all_axes()),
    **dict.fromkeys((*_REDUCTIONS, "argmax", "argmin"), _without("axes")),
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"), _but_param("axis")),
    **dict.fromkeys(("split", "top_k"), _but_param("axis")),
    **dict.fromkeys(("concatenate", "sort"), _but_param("dimension")),
    **dict.fromkeys(_WINDOWS, _all_axes(_has_window)),
    **dict.fromkeys(_MATRICES, _leading_axes(lambda _: 2)),
    **dict.fromkeys(("slice", "dynamic_slice", "dynamic_update_slice"), _all_axes(_is_cut)),
    **dict.fromkeys(("scatter", "scatter-add", "scatter-max", "scatter-min"), _scatter),
    **dict.fromkeys(
        ("random_bits", "random_seed", "random_split", "random_unwrap"), _leading_axes(lambda _: 0)
    ),
    "random_wrap": _leading_axes(lambda _: 1),
    "bitcast_convert_type": _leading_axes(lambda e: int(len(_shape(e)) > len(_result_shape(e)))),
    "broadcast_in_dim": _reordered("broadcast_dimensions", is_inverse=False),
    "conv_general_dilated": _convolution,
    "dot_general": _dot_general,
    "fft": _leading_axes(lambda equation: len(equation.params["fft_lengths"])),
    "gather": _gather,
    "pad": _all_axes(lambda equation, axis: any(equation.params["padding_config"][axis])),
    "reduce_sum": _without("axes", is_sum=True),
    "rev": _all_axes(lambda equation, axis: axis in equation.params["dimensions"]),
    "squeeze": _without("dimensions"),
    "stack": _stack,
    "tile": _all_axes(lambda equation, axis: equation.params["reps"][axis] != 1),
    "transpose": _reordered("permutation", is_inverse=True),
    "unstack": _without("axis"),
}
