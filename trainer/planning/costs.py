"""Estimates a placed program's memory and traffic on one device, from its shardings."""

import collections
import math
from typing import NamedTuple

import jax
from jax.sharding import NamedSharding

from meshfit import trees
from meshfit.analysis.activations import Shares
from meshfit.analysis.survey import Survey
from meshfit.step.layout import describe
from meshfit.step.program import Program


class _Split(NamedTuple):
    """Into how many shards an array is split, by what splits it."""

    fsdp: int
    own: int  # Its own layers and experts, over stages and expert groups.
    tensor: int  # Any other mesh axis.


def _split(program: Program, name: str, sharding: NamedSharding) -> _Split:
    sizes = {axis: sharding.mesh.shape[axis] for axis in jax.tree.leaves(tuple(sharding.spec))}
    own_axes = describe(program.spec, name, "parameter").own_axes
    own = math.prod(sizes.pop(axis, 1) for axis in own_axes)
    data_axes = *program.strategy.batch_axes, program.site.axes.sequence.name
    fsdp = math.prod(sizes.pop(axis, 1) for axis in data_axes)
    return _Split(fsdp, own, math.prod(sizes.values()))


def _itemsize(program: Program, unmixed: int = 4) -> int:
    return unmixed if program.config.precision == "float32" else 2


def gradient_bytes(program: Program, whole: bool = False) -> int:
    """The bytes of the gradients that one device keeps, or of the `whole` gradients."""
    slots = ((program.spec.slots[name], x) for name, x in program.gradient_shardings.items())
    return sum(
        math.prod(slot.shape if whole else x.shard_shape(slot.shape))
        * trees.wide(slot.dtype).itemsize
        for slot, x in slots
    )


def expert_bytes(program: Program) -> int:
    """What one layer's experts take while it runs: the device's own, whole, and their gradients."""
    axes, layers = program.site.axes, collections.Counter[tuple]()
    for slot in program.spec.slots.values():
        if slot.expert_axis is not None:
            layers[slot.keys[:-1]] += math.prod(slot.shape[slot.expert_axis :])
    total = max(layers.values(), default=0) * (2 * _itemsize(program) + 4)
    return total // (axes.experts.width * axes.tensor.width)


def shares(program: Program) -> Shares:
    """How the program's layout divides its activations and gradients."""
    axes, params = program.site.axes, trees.named(program.layout.params)
    is_sharded = any(_split(program, name, x.sharding).fsdp > 1 for name, x in params.items())
    kept = gradient_bytes(program) / max(gradient_bytes(program, whole=True), 1)
    return Shares(axes.tensor.width, is_sharded, kept, axes.sequence.width, axes.stages.width)


def traffic_bytes(program: Program, microbatches: int, survey: Survey) -> int:
    """What a device sends in one step, with ring collectives."""
    total, axes = _activation_traffic(program, microbatches, survey), program.site.axes
    params, stages = trees.named(program.layout.params), axes.stages.width
    weights = sum(x.size for x in params.values() if x.ndim > 1) or 1
    groups = program.strategy.shards * axes.sequence.width
    # How many vectors (tokens, pixels) go through each weight matrix on one device.
    vectors = survey.flops / (6 * weights * groups)
    for name, array in params.items():
        slot, uses = program.spec.slots[name], microbatches
        if stages > 1:
            uses = 1 if slot.layer_axis is None else microbatches + stages - 1
        fsdp, own, tensor = _split(program, name, array.sharding)
        itemsize = _itemsize(program, array.dtype.itemsize)
        size = array.size * itemsize / (tensor * own)
        # Sharded weights are all-gathered for the forward pass, and again for the backward one.
        total += 2 * uses * size * (1 - 1 / fsdp)
        if tensor > 1 and array.ndim > 1:
            across = array.size / (own * max(array.shape[-2:]))
            total += 2 * vectors * across * itemsize * (1 - 1 / tensor)
        if gradient := program.gradient_shardings.get(name):
            # A reduce-scatter into shards, and an all-reduce of each among its replicas.
            shards = _split(program, name, gradient).fsdp
            holders = groups if slot.expert_axis is None else groups // axes.experts.width
            scatter = size * (1 - 1 / shards)
            total += uses * scatter + 2 * (size / shards) * (1 - shards / holders)
            if shards > fsdp:  # Under ZeRO 1, the updated shards are all-gathered.
                total += scatter * array.dtype.itemsize / itemsize
    return round(total)


def _activation_traffic(program: Program, microbatches: int, survey: Survey) -> float:
    """The bytes of activations that a device sends in `attention`, `Experts` and a pipeline."""
    axes, elements = program.site.axes, collections.Counter(survey.handed)
    sequence, experts, stages = axes.sequence.width, axes.experts.width, axes.stages.width
    ticks = (microbatches + stages - 1) / microbatches
    sent = elements["sequence"] * (1 - 1 / sequence) + 2 * elements["experts"] * (experts - 1)
    sent *= ticks / stages
    if stages > 1:  # Each tick's results go on, and the last stage's to all.
        sent += elements["stages"] * (ticks + 2 * (1 - 1 / stages))
    return 2 * sent * _itemsize(program) / (program.strategy.shards * sequence)
