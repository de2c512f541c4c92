"""Where each array of the state lives."""

import dataclasses
import math
import warnings
from collections.abc import Mapping

import jax
from jax.sharding import NamedSharding, PartitionSpec

from meshfit import trees
from meshfit.errors import UsageError, some_of
from meshfit.model.site import Site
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


def gathered_for_stages(
    state: State, spec: ModelSpec, site: Site, memory: int | None
) -> dict[str, NamedSharding]:
    """The layouts of a pipeline's sharded weights, if each stage gathers its own once a step.

    It does if they then take, with the state, at most half of a device's `memory`.
    """
    if not (site.axes.stages and memory):
        return {}
    found = {}
    for name, array in trees.named(state.params).items():
        if (slot := spec.slots[name]).layer_axis is None:
            continue
        kept = "stages", "tensor", *(["experts"] if slot.expert_axis is not None else [])
        entries = (tuple(x for x in jax.tree.leaves(e) if x in kept) for e in array.sharding.spec)
        whole = array.sharding.update(spec=PartitionSpec(*(x or None for x in entries)))
        if whole.shard_shape(array.shape) != array.sharding.shard_shape(array.shape):
            found[name] = whole
    held = trees.bytes_per_device(state) + bytes_when_gathered(spec, found)
    return found if 2 * held <= memory else {}


def bytes_when_gathered(spec: ModelSpec, layouts: Mapping[str, NamedSharding]) -> int:
    """Of those weights on one device, with their gradients: one tick's, and the sum so far."""
    slots = ((spec.slots[name], x, name in spec.trainable) for name, x in layouts.items())
    return sum(
        math.prod(layout.shard_shape(slot.shape)) * (slot.dtype.itemsize + 8 * is_trained)
        for slot, layout, is_trained in slots
    )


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
