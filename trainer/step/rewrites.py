"""Rewrites traced equations into forms that XLA compiles, or that it runs well on a CPU."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.core import JaxprEqn

from meshfit.model.site import Site
from meshfit.step.jaxprs import MATMULS, PRINTS, RECOMPUTED
from meshfit.trees import PyTree

# Takes an equation, and those before it by the id of their result. Gives its replacement, if any.
Makers = dict[int, Any]
Rule = Callable[[Any, Makers], JaxprEqn | None]


def rules_for(site: Site, for_cpu: bool = False, rows: int = 0) -> list[Rule]:
    """The rules for code that runs at `site`. `for_cpu` adds those for a CPU's backward pass."""
    one_summed_axis = functools.partial(_one_summed_axis, rows if site.mesh else 0)
    rules: list[Rule] = [_mirror_matmul, one_summed_axis, _channels_last] if for_cpu else []
    rules = [_narrow_sum, *rules] if site.axes.tensor else rules
    if site.mesh and jax.__version_info__ < (0, 12):
        rules += [functools.partial(_even_scatter, site, rows), _int32_indices]
    return rules


def call_rewritten(
    function: Callable[[PyTree], PyTree], argument: PyTree, rules: Sequence[Rule]
) -> PyTree:
    """`function(argument)`, with each rule applied to its trace in turn."""
    if not rules:
        return function(argument)
    traced, shapes = trace_rewritten(function, argument, rules)
    results = core.jaxpr_as_fun(traced)(*jax.tree.leaves(argument))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def trace_rewritten(
    function: Callable[[PyTree], PyTree], argument: PyTree, rules: Sequence[Rule]
) -> tuple[core.ClosedJaxpr, PyTree]:
    """The trace that `call_rewritten` runs, and the shapes of its results."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(argument)
    for rule in rules:
        traced = _rewrite(traced, rule)
    return traced, shapes


def _rewrite(value: Any, rule: Rule) -> Any:
    """Returns `value` itself unless a rule applies inside it, since JAX caches by identity."""
    if isinstance(value, core.Jaxpr):
        equations, makers = [], dict[int, Any]()
        for equation in value.eqns:
            inner = {
                k: new for k, v in equation.params.items() if (new := _rewrite(v, rule)) is not v
            }
            if inner:
                equation = equation.replace(params=equation.params | inner)
            makers |= {id(result): equation for result in equation.outvars}
            equations.append(rule(equation, makers) or equation)
        is_same = all(a is b for a, b in zip(equations, value.eqns, strict=True))
        return value if is_same else value.replace(eqns=equations)
    if isinstance(value, core.ClosedJaxpr):
        jaxpr = _rewrite(value.jaxpr, rule)
        return value if jaxpr is value.jaxpr else core.ClosedJaxpr(jaxpr, value.consts)
    if type(value) is tuple:  # The branches of a cond.
        items = tuple(_rewrite(item, rule) for item in value)
        return value if all(map(operator.is_, items, value)) else items
    return value


def print_once(equation: Any, _: Makers) -> JaxprEqn | None:
    """JAX prints again when it recomputes a block for the backward pass."""
    if not (equation.effects and RECOMPUTED in str(equation.source_info.name_stack)):
        return None

    def silence(inner: Any, _: Makers) -> JaxprEqn | None:
        return _call_of(lambda *_: [], inner) if inner.primitive.name in PRINTS else None

    params = {key: _rewrite(value, silence) for key, value in equation.params.items()}
    return silence(equation, {}) or equation.replace(params=params)


def _even_scatter(site: Site, rows: int, equation: Any, _: Makers) -> JaxprEqn | None:
    """Before jax 0.12, XLA gets an embedding's gradient wrong if its table is split one way and
    its rows or positions unevenly another. So zeros are added to the updates to make them even."""
    if equation.primitive.name != "scatter-add":
        return None
    numbers, shape = equation.params["dimension_numbers"], equation.invars[2].aval.shape
    axes = [axis for axis in range(len(shape)) if axis not in numbers.update_window_dims]
    extra = dict.fromkeys(range(len(axes)), 0)
    for i, axis in enumerate(axes):
        width = site.shards if rows and shape[axis] % rows == 0 else 1
        width *= site.axes.sequence.width if i or len(axes) == 1 else 1
        if shape[axis] > 1 and i not in numbers.scatter_indices_batching_dims:
            extra[i] = -shape[axis] % width
    if not any(extra.values()):
        return None

    def scatter(operand: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
        by_axis = dict(zip(axes, extra.values(), strict=True))
        indices = jnp.pad(indices, [(0, extra.get(i, 0)) for i in range(indices.ndim)])
        updates = jnp.pad(updates, [(0, by_axis.get(i, 0)) for i in range(updates.ndim)])
        params = equation.params | {"unique_indices": False, "indices_are_sorted": False}
        return equation.primitive.bind(operand, indices, updates, **params)

    return _call_of(scatter, equation)


def _int32_indices(equation: Any, _: Makers) -> JaxprEqn | None:
    """Before jax 0.12, XLA aborts the process on a scatter that is split unevenly over devices,
    unless its indices are int32. Those in the gradient of a sort are not, nor are 16-bit tokens."""
    if (
        not equation.primitive.name.startswith("scatter")
        or equation.invars[1].aval.dtype == jnp.int32
    ):
        return None

    def scatter(operand: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
        own, wanted = jnp.iinfo(indices.dtype), jnp.iinfo(jnp.int32)
        indices = indices.clip(max(own.min, wanted.min), min(own.max, wanted.max))
        return equation.primitive.bind(
            operand, indices.astype(jnp.int32), updates, **equation.params
        )

    return _call_of(scatter, equation)


def _narrow_sum(equation: Any, makers: Makers) -> JaxprEqn | None:
    """Layers that share a float32 input each widen its 16-bit cotangent. Under tensor parallelism
    XLA would all-reduce their sum in float32. Added up first, they travel in 16 bits."""

    def terms(variable: Any) -> list[Any]:
        if (maker := makers.get(id(variable))) is None:
            return [None]
        kind = maker.primitive.name
        if kind == "add_any":
            return [term for operand in maker.invars for term in terms(operand)]
        matmul = makers.get(id(maker.invars[0])) if kind == "convert_element_type" else None
        return [matmul.outvars[0] if matmul and matmul.primitive.name in MATMULS else None]

    if equation.primitive.name != "add_any":
        return None
    found = terms(equation.outvars[0])
    if None in found or {x.aval.dtype.itemsize for x in found} != {2}:
        return None

    def add(*arrays: jax.Array) -> jax.Array:
        return functools.reduce(operator.add, arrays).astype(equation.outvars[0].aval.dtype)

    return _call_of(add, equation.replace(invars=found))


def _mirror_matmul(transpose: Any, makers: Makers) -> JaxprEqn | None:
    """JAX writes a weight's gradient as `(gᵀ·x)ᵀ`. Once the sum across devices sits between the
    two, XLA transposes it in memory. `xᵀ·g` needs no transpose."""
    matmul = (
        makers.get(id(transpose.invars[0])) if transpose.primitive.name == "transpose" else None
    )
    if matmul is None or matmul.primitive.name != "dot_general":
        return None
    (summed, batched), precision = matmul.params["dimension_numbers"], matmul.params["precision"]
    left = matmul.invars[0].aval.ndim - len(summed[0])
    mirrored = (*range(left, matmul.outvars[0].aval.ndim), *range(left))
    is_plain = not batched[0] and isinstance(precision, tuple | None)
    if not is_plain or tuple(transpose.params["permutation"]) != mirrored:
        return None
    swapped = {
        "dimension_numbers": (summed[::-1], batched),
        "precision": precision and precision[::-1],
        "out_sharding": matmul.params["out_sharding"] and transpose.outvars[0].aval.sharding,
    }
    return matmul.replace(
        invars=matmul.invars[::-1], outvars=transpose.outvars, params=matmul.params | swapped
    )


def _one_summed_axis(split_rows: int, equation: Any, _: Makers) -> JaxprEqn | None:
    """A weight's gradient sums over the batch and the length. For two such axes XLA transposes the
    layer's input, and computes its activation again, an element at a time, while it does."""
    if equation.primitive.name != "dot_general":
        return None
    summed, batched = equation.params["dimension_numbers"]
    count = len(summed[0])
    if count < 2 or batched[0] or any(tuple(axes) != tuple(range(count)) for axes in summed):
        return None
    first, *others = equation.invars[0].aval.shape[:count]
    if first != split_rows and split_rows in others:
        return None  # Merged behind another axis, rows could not stay on their devices.

    def multiply(*operands: jax.Array) -> jax.Array:
        numbers = (((0,), (0,)), ((), ()))
        params = equation.params | {"dimension_numbers": numbers, "out_sharding": None}
        return equation.primitive.bind(*(jax.lax.collapse(x, 0, count) for x in operands), **params)

    return _call_of(multiply, equation)


def _channels_last(equation: Any, _: Makers) -> JaxprEqn | None:
    """The CPU's fast convolution takes one order of axes, and inside a loop XLA does not convert
    to it. Any other order runs several times slower."""
    if equation.primitive.name != "conv_general_dilated":
        return None
    given = equation.params["dimension_numbers"]
    last = len(given.lhs_spec) - 1
    rows, kernel = (0, last, *range(1, last)), (last, last - 1, *range(last - 1))
    wanted = jax.lax.ConvDimensionNumbers(rows, kernel, rows)
    if given == wanted:
        return None

    def convolve(x: jax.Array, weights: jax.Array) -> jax.Array:
        x = jnp.moveaxis(x, given.lhs_spec, rows)
        weights = jnp.moveaxis(weights, given.rhs_spec, kernel)
        params = equation.params | {"dimension_numbers": wanted, "out_sharding": None}
        return jnp.moveaxis(equation.primitive.bind(x, weights, **params), rows, given.out_spec)

    return _call_of(convolve, equation)


def _call_of(function: Callable[..., PyTree], equation: Any) -> Any:
    (call,) = jax.make_jaxpr(jax.jit(function))(*(v.aval for v in equation.invars)).eqns
    ends = {"invars": equation.invars, "outvars": equation.outvars}
    return call.replace(**ends, source_info=equation.source_info)
