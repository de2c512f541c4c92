"""Memory and traffic of a layout, by arithmetic on its shardings. All figures are per device."""

import math
from typing import Any

import jax

from meshfit import trees
from meshfit.program import Program


def gradient_bytes(program: Program) -> int:
    slots = program.blueprint.slots
    return sum(
        math.prod(sharding.shard_shape(slots[name].shape)) * max(slots[name].dtype.itemsize, 4)
        for name, sharding in program.step.gradient_shardings.items()
    )


def _splits(sharding: Any, batch_axes: tuple[str, ...]) -> tuple[int, int]:
    """Into how many parts an array is split over the batch's axes, and over the others."""
    names = jax.tree.leaves(tuple(sharding.spec))
    sizes = {name: sharding.mesh.shape[name] for name in names}
    over_batch = math.prod(size for name, size in sizes.items() if name in batch_axes)
    return over_batch, math.prod(sizes.values()) // over_batch


def gathered_bytes(program: Program) -> int:
    """The largest matrix that has to be put together for use, and its gradient."""
    return 2 * max(
        math.prod(x.shape[-2:])
        * x.dtype.itemsize
        // _splits(x.sharding, program.strategy.batch_axes)[1]
        if _splits(x.sharding, program.strategy.batch_axes)[0] > 1
        else 0
        for x in jax.tree.leaves(program.layout.params)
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
