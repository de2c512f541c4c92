"""Puts the backward pass's matmuls and convolutions into forms that XLA runs well on a CPU."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

# Takes an equation, and those before it by the id of their result. Gives its replacement, if any.
Rule = Callable[[Any, dict[int, Any]], Any]


def call_rewritten(function: Callable[[Any], Any], argument: Any) -> Any:
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(argument)
    for rule in (_mirror_matmul, _one_summed_axis, _channels_last):
        traced = _rewrite(traced, rule)
    results = core.jaxpr_as_fun(traced)(*jax.tree.leaves(argument))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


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
    return value


def _mirror_matmul(transpose: Any, makers: dict[int, Any]) -> Any:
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


def _one_summed_axis(equation: Any, _: dict[int, Any]) -> Any:
    """A weight's gradient sums over the batch and the length. For two such axes XLA transposes the
    layer's input, and computes its activation again, an element at a time, while it does."""
    if equation.primitive.name != "dot_general":
        return None
    summed, batched = equation.params["dimension_numbers"]
    count = len(summed[0])
    if count < 2 or batched[0] or any(tuple(axes) != tuple(range(count)) for axes in summed):
        return None

    def multiply(*operands: jax.Array) -> jax.Array:
        numbers = (((0,), (0,)), ((), ()))
        params = equation.params | {"dimension_numbers": numbers, "out_sharding": None}
        return equation.primitive.bind(*(jax.lax.collapse(x, 0, count) for x in operands), **params)

    return _call_of(multiply, equation)


def _channels_last(equation: Any, _: dict[int, Any]) -> Any:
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


def _call_of(function: Callable[..., jax.Array], equation: Any) -> Any:
    (call,) = jax.make_jaxpr(jax.jit(function))(*(v.aval for v in equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)
