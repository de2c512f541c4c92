"""Where each array of the state lives."""

import dataclasses
import warnings

import jax

from meshfit import trees
from meshfit.errors import UsageError, some_of
from meshfit.model.spec import ModelSpec
from meshfit.model.state import State
from meshfit.step import offloading
from meshfit.step.cohorts import is_clocks
from meshfit.strategies.contract import ArrayInfo, Role, Strategy
from meshfit.units import format_bytes

_ROLES: dict[str, Role] = {
    "params": "parameter",
    "ema": "parameter",
    "variables": "variable",
    "ema_variables": "variable",
    "opt_state": "optimizer",
    "remainders": "optimizer",
}


def describe(spec: ModelSpec, name: str, role: Role) -> ArrayInfo:
    """What a strategy is told of the model's array `name`, or of one that mirrors it."""
    slot = spec.slots[name]
    axes = slot.annotation, slot.layer_axis, slot.expert_axis
    return ArrayInfo(name, slot.shape, slot.dtype, role, *axes)


def lay_out(shapes: State, spec: ModelSpec, strategy: Strategy, offload: bool) -> State:
    """`shapes`, with the strategy's sharding on every array. `offload` is for the optimizer's."""
    if offload and strategy.axis_name:
        raise UsageError(
            f"offload='optimizer' is not supported by {type(strategy).__name__}, which maps the "
            "step over devices. Use strategy.name='jit', 'zero1' or 'fsdp'."
        )
    parameters = [describe(spec, name, "parameter") for name in spec.parameters]
    strategy.check(parameters)
    strategy.check_widths(parameters)

    def place(name: str, shape: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        field = name.partition("/")[0]
        sharding = strategy.replicated
        if field in _ROLES and not (trees.is_key(shape) or is_clocks(name)):
            owner = trees.owner_of(name, spec.slots)
            array = ArrayInfo(name, shape.shape, shape.dtype, _ROLES[field])
            if owner and spec.slots[owner].shape == shape.shape:
                array = dataclasses.replace(describe(spec, owner, array.role), dtype=shape.dtype)
            elif owner and spec.slots[owner].shape[:1] == shape.shape[:1]:  # Factored moments.
                array = dataclasses.replace(array, layer_axis=spec.slots[owner].layer_axis)
            sharding = strategy.sharding(array)
            if offload and field == "opt_state" and offloading.movable(shape):
                sharding = offloading.on_host(sharding)
        return jax.ShapeDtypeStruct(shape.shape, shape.dtype, sharding=sharding)

    return trees.map_named(place, shapes)


def warn_of_whole_arrays(state: State, spec: ModelSpec, strategy: Strategy) -> None:
    """Names the large parameters that are whole only because no axis of theirs divides evenly."""
    count = len(strategy.devices)
    whole = []
    for name, array in trees.named(state.params).items():
        if array.sharding.is_fully_replicated and trees.total_bytes(array) >= 2**20:
            for role in ("parameter", "optimizer"):
                info = describe(spec, name, role)
                even = dataclasses.replace(info, shape=tuple(n * count for n in info.shape))
                if (
                    strategy.sharding(info).is_fully_replicated
                    and not strategy.sharding(even).is_fully_replicated
                ):
                    whole.append(f"{name} {array.shape} ({format_bytes(trees.total_bytes(array))})")
                    break
    if whole:
        warnings.warn(
            f"Kept whole on every device, as no axis divides evenly: {some_of(whole)}. "
            f"Pad an axis to a multiple of {count} to have it split.",
            stacklevel=2,
        )
