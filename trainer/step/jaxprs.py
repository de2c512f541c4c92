"""Helpers that read jaxprs, JAX's traced programs.

They lean on things that JAX does not document: the params of its loops and calls, and the
tracebacks of equations. `tests/trainer/step/test_jaxprs.py` fails if those change.
"""

import contextlib
import math
import os
from collections.abc import Collection, Iterator, Sequence
from typing import Any, TypeAlias, cast

import flax
import jax
import jax.numpy as jnp
import optax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.interpreters import partial_eval

from meshfit import trees

AnyJaxpr: TypeAlias = Jaxpr | ClosedJaxpr
Atom: TypeAlias = Var | Literal  # An operand of an equation.
MATMULS = ("dot_general", "conv_general_dilated")
PRINTS = ("debug_print", "debug_callback")
# They run their body once, on their own operands. In jax 0.12, "closed_call" is "eval_jaxpr".
CALLS = ("jit", "closed_call", "eval_jaxpr", "remat2")
RECOMPUTED = "rematted_computation"  # The named scope of a checkpointed block's second pass.
_LIBRARIES = tuple(os.path.dirname(x.__file__ or "") + os.sep for x in (jax, flax, optax, trees))


def aval(atom: Atom) -> jax.core.ShapedArray:
    """The shape and dtype of a variable or a literal."""
    return cast(jax.core.ShapedArray, atom.aval)


def bodies(equation: JaxprEqn) -> list[Any]:
    """The jaxprs inside a call, a loop or a branch, with their constants if they have any."""
    values = (x if isinstance(x, tuple) else (x,) for x in equation.params.values())
    return [x for each in values for x in each if isinstance(x, AnyJaxpr)]


def opened(body: AnyJaxpr) -> tuple[Jaxpr, Sequence[Any]]:
    """A jaxpr and its constants. From jax 0.12 on, the two classes are one."""
    return (body.jaxpr, body.consts) if isinstance(body, ClosedJaxpr) else (body, ())


def walk(jaxpr: AnyJaxpr) -> Iterator[JaxprEqn]:
    """Every equation, those inside others included."""
    for equation in jaxpr.eqns:
        yield equation
        for body in bodies(equation):
            yield from walk(body)


@contextlib.contextmanager
def standing_for(equation: JaxprEqn) -> Iterator[None]:
    """What is traced in the `with` block gets the named scopes and the line of `equation`."""
    source = equation.source_info
    scope = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=scope):
        yield


def apply(equation: JaxprEqn, operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    """Applies an equation's primitive to arrays."""
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return list(results) if primitive.multiple_results else [results]


def bind(equation: JaxprEqn, operands: Sequence[Any], params: dict[str, Any]) -> Sequence[Any]:
    """Applies an equation's primitive to arrays, under the name and the line that it had."""
    with standing_for(equation):
        return apply(equation, operands, params)


def scanned(scan: JaxprEqn) -> tuple[slice, int]:
    """The slice of a scan's operands that is its carry, and the index of its first `xs`."""
    body = opened(scan.params["jaxpr"])[0]
    whole, carried = (
        sum(aval(a).ndim == aval(b).ndim for a, b in zip(outer, inner, strict=True))
        for outer, inner in ((scan.invars, body.invars), (scan.outvars, body.outvars))
    )
    return slice(whole - carried, whole), whole


def pullback(call: JaxprEqn) -> tuple[ClosedJaxpr, list[int], list[int]]:
    """The backward pass of a call with a custom derivative, and the indices of the results and of
    the operands that have cotangents. It takes all operands, and then the results' cotangents."""

    def floats(variables: Sequence[Atom], start: int) -> list[int]:
        dtypes = enumerate(aval(v).dtype for v in variables)
        return [i for i, dtype in dtypes if i >= start and jnp.issubdtype(dtype, jnp.inexact)]

    results, operands = floats(call.outvars, 0), floats(call.invars, call.params["num_consts"])

    def backward(given: list[jax.Array], cotangents: list[jax.Array]) -> Any:
        def forward(*moving: jax.Array) -> list[jax.Array]:
            now = dict(enumerate(given)) | dict(zip(operands, moving, strict=True))
            found = bind(call, list(now.values()), call.params)
            return [found[i] for i in results]

        return jax.vjp(forward, *(given[i] for i in operands))[1](cotangents)

    shapes = [v.aval for v in call.invars], [call.outvars[i].aval for i in results]
    return jax.make_jaxpr(backward)(*shapes), results, operands


def frames(equation: JaxprEqn) -> Sequence[Any]:
    """The Python calls that made an equation, from the innermost out to where its trace began."""
    traceback: Any = equation.source_info.traceback
    return traceback.frames if traceback else ()


def is_users(frame: Any) -> bool:
    """Whether a frame is outside Python itself, JAX, Flax, Optax and meshfit."""
    is_python = os.path.dirname(frame.file_name) == os.path.dirname(os.__file__)
    return not (is_python or frame.file_name.startswith(_LIBRARIES))


def users_line(calls: Sequence[JaxprEqn]) -> str | None:
    """The "file:line" of the user's code that made the last of some nested equations."""
    own = (x for equation in reversed(calls) for x in frames(equation) if is_users(x))
    return next((f"{frame.file_name}:{frame.line_num}" for frame in own), None)


def name_of(call: JaxprEqn) -> str:
    """The name of the Python function that was traced for a call's body."""
    return opened(bodies(call)[0])[0].debug_info.func_name


def without_dead_code(jaxpr: Jaxpr) -> Jaxpr:
    """`jaxpr` less the equations that no result depends on. It keeps all its inputs."""
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


def marks(jaxpr: Jaxpr, in_loop: bool = False) -> Iterator[tuple[str, bool]]:
    """Each `checkpoint_name`, and whether it is inside a loop."""
    for equation in jaxpr.eqns:
        kind = equation.primitive.name
        if kind == "name":
            yield equation.params["name"], in_loop
        for body in bodies(equation):
            yield from marks(body, in_loop or kind in ("scan", "while"))


def matmul_flops(jaxpr: Jaxpr, narrow_only: bool = False) -> int:
    """The FLOPs of matmuls and convolutions, at two per multiply-add.

    With `narrow_only`, only of those whose operands have fewer than 32 bits.
    """
    total = 0
    for equation in jaxpr.eqns:
        kind, params = equation.primitive.name, equation.params
        if kind in MATMULS:
            if narrow_only and any(aval(v).dtype.itemsize > 2 for v in equation.invars):
                continue
            right = aval(equation.invars[1]).shape
            if kind == "dot_general":
                summed = params["dimension_numbers"][0][1]
            else:
                summed = params["dimension_numbers"].rhs_spec[1:]
            total += 2 * aval(equation.outvars[0]).size * math.prod(right[i] for i in summed)
        elif inner := [matmul_flops(j, narrow_only) for j in bodies(equation)]:
            total += max(inner) * _repeats(kind, params)
    return total


def _repeats(kind: str, params: dict[str, Any]) -> int:
    """How often an equation runs its body, over all devices."""
    if kind == "scan":
        return params["length"]
    if kind == "shard_map":
        return params["mesh"].size
    if kind == "pallas_call":
        return math.prod(n for n in params["grid_mapping"].grid if isinstance(n, int))
    return 1


def inputs_behind(jaxpr: Jaxpr, outputs: Collection[int]) -> list[bool]:
    """For each input, whether the outputs with these indices depend on it."""
    return partial_eval.dce_jaxpr(jaxpr, [i in outputs for i in range(len(jaxpr.outvars))])[1]


def copied_inputs(body: AnyJaxpr) -> list[int | None]:
    """For each output, the index of the input that it merely passes on, if it does."""
    jaxpr = opened(body)[0]
    sources: dict[int, int | None] = {id(v): i for i, v in enumerate(jaxpr.invars)}
    for equation in jaxpr.eqns:
        operands, results = [sources.get(id(v)) for v in equation.invars], equation.outvars
        inside = [opened(x)[0] for x in bodies(equation)]
        if equation.primitive.name in ("transpose", "sharding_constraint", "stop_gradient"):
            sources[id(results[0])] = operands[0]
        elif inside := [x for x in inside if len(x.outvars) == len(results)]:
            # Calls, scans, loops and branches all take their body's inputs last.
            for result, *found in zip(results, *map(copied_inputs, inside), strict=True):
                if found[0] is not None and len(set(found)) == 1:
                    sources[id(result)] = operands[found[0] - len(inside[0].invars)]
    return [sources.get(id(v)) for v in jaxpr.outvars]
