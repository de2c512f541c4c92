"""Memory and traffic of a layout, by arithmetic on its shardings. All figures are per device."""

import math
from typing import Any

import jax

from meshfit import trees
from meshfit.model.blueprint import Slot
from meshfit.planning.activations import Shares
from meshfit.step.program import Program


def gradient_bytes(program: Program) -> int:
    slots = program.blueprint.slots
    return sum(
        _gradient_bytes(slots[name], sharding.shard_shape(slots[name].shape))
        for name, sharding in program.step.gradient_shardings.items()
    )


def _gradient_bytes(slot: Slot, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * trees.wide(slot.dtype).itemsize


def _splits(sharding: Any, batch_axes: tuple[str, ...]) -> tuple[int, int]:
    """Into how many parts an array is split over the batch's axes, and over the others."""
    names = jax.tree.leaves(tuple(sharding.spec))
    sizes = {name: sharding.mesh.shape[name] for name in names}
    over_batch = math.prod(size for name, size in sizes.items() if name in batch_axes)
    return over_batch, math.prod(sizes.values()) // over_batch


def shares(program: Program) -> Shares:
    slots, strategy = program.blueprint.slots, program.strategy
    whole = sum(_gradient_bytes(slots[name], slots[name].shape) for name in program.recipe.trained)
    params = jax.tree.leaves(program.layout.params)
    return Shares(
        tensor=strategy.mesh.shape.get("tensor", 1),
        weights_are_sharded=any(_splits(x.sharding, strategy.batch_axes)[0] > 1 for x in params),
        gradients=gradient_bytes(program) / max(whole, 1),
    )


def traffic_bytes(program: Program, microbatches: int, flops: int) -> int:
    """What a device sends in one step, with ring collectives."""
    strategy, total = program.strategy, 0.0
    params = trees.named(program.layout.params)
    weights = sum(x.size for x in params.values() if x.ndim > 1) or 1
    # How many vectors (tokens, pixels) go through each weight matrix on one device.
    vectors = flops / (6 * weights * strategy.shards)
    for name, array in params.items():
        parts, width = _splits(array.sharding, strategy.batch_axes)
        itemsize = 2 if program.config.precision == "bfloat16" else array.dtype.itemsize
        size = array.size * itemsize / width
        # Sharded weights are gathered for the forward pass, and again for the backward one.
        total += 2 * microbatches * size * (1 - 1 / parts)
        if width > 1 and array.ndim > 1:
            across = array.size / max(array.shape[-2:])
            total += 2 * vectors * across * itemsize * (1 - 1 / width)
        if gradient := program.step.gradient_shardings.get(name):
            shares = _splits(gradient, strategy.batch_axes)[0]
            scatter = size * (1 - 1 / shares)
            total += microbatches * scatter + 2 * (size / shares) * (1 - shares / strategy.shards)
            if shares > parts:  # Each device updated its share of whole weights.
                total += scatter * array.dtype.itemsize / itemsize
    return round(total)
