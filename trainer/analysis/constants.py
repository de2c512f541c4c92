"""Finds the constants in a trace, to compare them across hosts and to hash initial weights."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from meshfit import trees
from meshfit.cluster import agreement, hosts
from meshfit.step import jaxprs
from meshfit.step.jaxprs import AnyJaxpr, Atom


def constants(body: AnyJaxpr, calls: Sequence[JaxprEqn] = ()) -> Iterator[tuple[Any, list]]:
    """Each constant and literal of a jaxpr, with the nested equations that first use it."""
    jaxpr, values = jaxprs.opened(body)
    unused = dict(zip(map(id, jaxpr.constvars), values, strict=False))
    uses = [(atom, [*calls, equation]) for equation in jaxpr.eqns for atom in equation.invars]
    for atom, place in (*uses, *((atom, [*calls]) for atom in jaxpr.outvars)):
        if isinstance(atom, Literal):
            yield atom.val, place
        elif id(atom) in unused:
            yield unused.pop(id(atom)), place
    for equation in jaxpr.eqns:
        for inner in jaxprs.bodies(equation):
            yield from constants(inner, [*calls, equation])


def require_the_same(traced: jax.stages.Traced) -> None:
    """Raises on every host unless all have traced the same constants into a function."""
    if hosts.count() == 1:
        return
    found = [(x, place) for x, place in constants(traced.jaxpr) if _is_on_this_host(x)]
    differing = agreement.differing({str(i): agreement.sketch(x[0]) for i, x in enumerate(found)})

    def describe(index: int) -> str:
        if index >= len(found):
            return "one that this host lacks"
        value, place = found[index]
        line = jaxprs.users_line(place)
        return f"{jax.typeof(value).str_short()}{f' at {line}' if line else ''}"

    agreement.refuse(
        "a constant in the loss, the outputs or the optimizer",
        {describe(int(index)): host for index, host in differing.items()},
        "It may be drawn without a seed, or computed from data or a file that each host has its "
        "own copy of. Make it the same on every host.",
    )


def _is_on_this_host(value: object) -> bool:
    return not isinstance(value, jax.Array) or value.is_fully_addressable


def recipes(traced: jax.stages.Traced) -> dict[str, str]:
    """Hashes the operations and constants behind each array in the dict that `traced` returns.
    It must take no arguments, so equal hashes mean equal arrays."""
    jaxpr, values = jaxprs.opened(traced.jaxpr)
    known = {id(v): _hash(_bytes(x)) for v, x in zip(jaxpr.constvars, values, strict=True)}

    def of(atom: Atom) -> str:
        return _hash(_bytes(atom.val)) if isinstance(atom, Literal) else known[id(atom)]

    for equation in jaxpr.eqns:
        inner = [_bytes(x) for body in jaxprs.bodies(equation) for x, _ in constants(body)]
        whole = _hash(equation.primitive.name, *map(of, equation.invars), *inner)
        known |= {id(v): _hash(whole, i, v.aval) for i, v in enumerate(equation.outvars)}
    return dict(zip(sorted(traced.out_info), map(of, jaxpr.outvars), strict=True))


def _bytes(value: object) -> str:
    if isinstance(value, jax.Array) and trees.is_key(value):
        value = jax.random.key_data(value)
    return hashlib.sha256(np.asarray(jax.device_get(value)).tobytes()).hexdigest()


def _hash(*parts: object) -> str:
    return hashlib.sha256(" ".join(map(str, parts)).encode()).hexdigest()[:16]
