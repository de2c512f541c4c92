"""Placeholders for published weights while `make_model` is traced.

The trace then shows which path each one ends up at, however the model is held, copied or cut.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Mapping, Sequence

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import JaxprEqn

from meshfit.console import notice
from meshfit.errors import UsageError, some_of
from meshfit.model.patches import set_to
from meshfit.model.policy import given_name
from meshfit.model.quantization import QUANTIZE_CALL
from meshfit.pretrained import weight_files
from meshfit.pretrained.architecture import Architecture
from meshfit.weights.hub import Origin
from meshfit.weights.lazy import Lazy

_MARK = "published weight "


@dataclasses.dataclass(frozen=True)
class Promise:
    """A published weight that is read later, when the state is created."""

    origin: Origin
    size: Architecture
    path: str  # In the model as `from_hub` made it.


_made: contextvars.ContextVar[list[Promise] | None] = contextvars.ContextVar("made", default=None)


def taken() -> contextlib.AbstractContextManager[list[Promise]]:
    """Makes `from_hub` give placeholders in the `with` block, and yields their promises."""
    return set_to(_made, [])


def is_recording() -> bool:
    return _made.get() is not None


def placeholder(promise: Promise, value: jax.Array) -> jax.Array:
    """`value`, which stands in until the weight is read, and is marked so in the trace."""
    made = _made.get()
    assert made is not None
    made.append(promise)
    return checkpoint_name(value, f"{_MARK}{len(made) - 1}")


def placeholder_index(equation: JaxprEqn) -> int | None:
    """Which placeholder an equation makes, if any."""
    name = given_name(equation.primitive, equation.params)
    return int(name.removeprefix(_MARK)) if name.startswith(_MARK) else None


def is_cast_or_copy(equation: JaxprEqn) -> bool:
    return equation.primitive.name in ("convert_element_type", "copy")


def by_path(made: Sequence[Promise], traced: jax.stages.Traced) -> dict[str, Promise]:
    """Maps each path that holds a placeholder, in the result of `traced`, to its promise."""
    jaxpr, held, unseen = traced.jaxpr.jaxpr, dict[int, Promise](), set(range(len(made)))
    for equation in jaxpr.eqns:
        used = [held[id(v)] for v in equation.invars if id(v) in held]
        if (index := placeholder_index(equation)) is not None:
            unseen.discard(index)
            held[id(equation.outvars[0])] = made[index]
        elif used and is_cast_or_copy(equation):
            held[id(equation.outvars[0])] = used[0]
        elif used and equation.params.get("name") == QUANTIZE_CALL:
            held |= dict.fromkeys(map(id, equation.outvars), used[0])
        elif used:
            name = weight_files.names_of(used[0].size)[used[0].path].published[0]
            raise UsageError(
                f"make_model computes with {name}, but published weights are "
                "read only later, each device's slice alone. In make_model, put a fresh array or "
                "layer in its place, and give its values in make_weights, from "
                "meshfit.read_weights."
            )
    if unseen:
        raise UsageError(
            "make_model calls from_hub inside a JAX transform, such as jit. Call it directly: "
            "meshfit traces make_model itself."
        )
    results = zip(sorted(traced.out_info), jaxpr.outvars, strict=True)
    return {path: held[id(v)] for path, v in results if id(v) in held}


def kept(due: Mapping[str, Promise]) -> dict[str, Lazy]:
    """The lazy array for each key of `due`, but for those of a head that was not published."""
    found: dict[str, Lazy] = {}
    for origin, size in dict.fromkeys((promise.origin, promise.size) for promise in due.values()):
        own = {key: x.path for key, x in due.items() if (x.origin, x.size) == (origin, size)}
        weights = weight_files.open_weights(origin, size)
        arrays = weight_files.by_path(weights, size, list(own.values()), origin.name)
        found |= {key: arrays[path] for key, path in own.items() if path in arrays}
        unused = weight_files.unused(weights, size)
        if floats := [x for x in unused if not x.endswith(("position_ids", "num_batches_tracked"))]:
            notice(f"Unused in the weights of {origin.name}: {some_of(sorted(floats))}.")
    return found
