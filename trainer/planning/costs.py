"""Memory and traffic of a layout, by arithmetic on its shardings. All figures are per device."""

import collections
import math
from typing import Any

import jax

from meshfit import trees
from meshfit.analysis.activations import Shares
from meshfit.analysis.survey import Survey
from meshfit.model.spec import Slot
from meshfit.step.layout import describe
from meshfit.step.program import Program


def gradient_bytes(program: Program) -> int:
    slots = program.spec.slots
    return sum(
        _gradient_bytes(slots[name], sharding.shard_shape(slots[name].shape))
        for name, sharding in program.gradient_shardings.items()
    )


def _gradient_bytes(slot: Slot, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * trees.wide(slot.dtype).itemsize


def expert_bytes(program: Program) -> int:
    """What one layer's experts take while it runs: the device's own, whole, and their gradients."""
    site, layers = program.site, collections.Counter[Any]()
    for slot in program.spec.slots.values():
        if slot.expert_axis is not None:
            layers[slot.keys[:-1]] += math.prod(slot.shape[slot.expert_axis :])
    itemsize = 2 if program.config.precision == "bfloat16" else 4
    return (
        max(layers.values(), default=0)
        * (2 * itemsize + 4)
        // (site.axes.experts.width * site.axes.tensor.width)
    )


def _splits(program: Program, name: str, sharding: Any) -> tuple[int, int, int]:
    """Into how many parts an array is split by FSDP, by its own layers and experts, and by any
    other axis."""
    sizes = {axis: sharding.mesh.shape[axis] for axis in jax.tree.leaves(tuple(sharding.spec))}
    own_axes = describe(program.spec, name, "parameter").own_axes
    own = math.prod(sizes.pop(axis, 1) for axis in own_axes)
    gathered = math.prod(
        sizes.pop(a, 1) for a in (*program.strategy.batch_axes, program.site.axes.sequence.name)
    )
    return gathered, own, math.prod(sizes.values())


def shares(program: Program) -> Shares:
    slots, site = program.spec.slots, program.site
    whole = sum(_gradient_bytes(slots[name], slots[name].shape) for name in program.trained)
    params = trees.named(program.layout.params)
    return Shares(
        tensor=site.axes.tensor.width,
        weights_are_sharded=any(_splits(program, n, x.sharding)[0] > 1 for n, x in params.items()),
        gradients=gradient_bytes(program) / max(whole, 1),
        sequence=site.axes.sequence.width,
        stages=site.axes.stages.width,
    )


def traffic_bytes(program: Program, microbatches: int, facts: Survey) -> int:
    """What a device sends in one step, with ring collectives."""
    strategy, site = program.strategy, program.site
    total = _exchanged(program, microbatches, facts)
    params, stages = trees.named(program.layout.params), site.axes.stages.width
    weights = sum(x.size for x in params.values() if x.ndim > 1) or 1
    groups = strategy.shards * site.axes.sequence.width
    # How many vectors (tokens, pixels) go through each weight matrix on one device.
    vectors = facts.flops / (6 * weights * groups)
    for name, array in params.items():
        slot, uses = program.spec.slots[name], microbatches
        if stages > 1:
            uses = 1 if slot.layer_axis is None else microbatches + stages - 1
        parts, own, width = _splits(program, name, array.sharding)
        itemsize = 2 if program.config.precision == "bfloat16" else array.dtype.itemsize
        size = array.size * itemsize / (width * own)
        # Sharded weights are gathered for the forward pass, and again for the backward one.
        total += 2 * uses * size * (1 - 1 / parts)
        if width > 1 and array.ndim > 1:
            across = array.size / (own * max(array.shape[-2:]))
            total += 2 * vectors * across * itemsize * (1 - 1 / width)
        if gradient := program.gradient_shardings.get(name):
            shares = _splits(program, name, gradient)[0]
            holders = groups if slot.expert_axis is None else groups // site.axes.experts.width
            scatter = size * (1 - 1 / shares)
            total += uses * scatter + 2 * (size / shares) * (1 - shares / holders)
            if shares > parts:  # Each device updated its share of whole weights.
                total += scatter * array.dtype.itemsize / itemsize
    return round(total)


def _exchanged(program: Program, microbatches: int, facts: Survey) -> float:
    """The bytes of activations that a device sends in `attention`, `Experts` and a pipeline."""
    site, handed = program.site, collections.Counter(facts.handed)
    sequence, experts, stages = (
        site.axes.sequence.width,
        site.axes.experts.width,
        site.axes.stages.width,
    )
    ticks = (microbatches + stages - 1) / microbatches
    numbers = handed["sequence"] * (1 - 1 / sequence) + 2 * handed["experts"] * (experts - 1)
    numbers *= ticks / stages
    if stages > 1:  # Each tick's results go on, and the last stage's to all.
        numbers += handed["stages"] * (ticks + 2 * (1 - 1 / stages))
    itemsize = 2 if program.config.precision == "bfloat16" else 4
    return 2 * numbers * itemsize / (program.strategy.shards * sequence)
