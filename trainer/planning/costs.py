"""Estimates a placed program's memory, traffic and time on one device, from its shardings."""

import collections
import math
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding

from meshfit import trees
from meshfit.analysis.activations import Shares
from meshfit.analysis.survey import Survey
from meshfit.step.layout import bytes_when_gathered, describe
from meshfit.step.program import Program

# How many FLOPs a recent accelerator does while it sends a byte to another, or reads one itself.
_FLOPS_PER_BYTE_SENT, _FLOPS_PER_BYTE_READ = 1000, 200
# A layer has to wait for its weights, while gradients can travel behind the next one's work.
_WAITING = 1.1


class Traffic(NamedTuple):
    """The bytes that a device sends in one step, with ring collectives."""

    weights: float
    rest: float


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


def gathered_bytes(program: Program) -> int:
    """What a stage's weights take if it gathers them once, with their whole gradients."""
    return bytes_when_gathered(program.spec, program.gathered)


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
    layouts = {name: x.sharding for name, x in params.items()} | program.gathered
    is_sharded = any(_split(program, name, x).fsdp > 1 for name, x in layouts.items())
    kept = gradient_bytes(program) / max(gradient_bytes(program, whole=True), 1)
    return Shares(axes.tensor.width, is_sharded, kept, axes.sequence.width, axes.stages.width)


def traffic(program: Program, microbatches: int, survey: Survey) -> Traffic:
    weights, rest = 0.0, _activation_traffic(program, microbatches, survey)
    params, axes = trees.named(program.layout.params), program.site.axes
    matrices = sum(x.size for x in params.values() if x.ndim > 1) or 1
    groups, stages = program.strategy.shards * axes.sequence.width, axes.stages.width
    # How many vectors (tokens, pixels) go through each weight matrix on one device.
    vectors = survey.flops / (6 * matrices * groups)
    for name, array in params.items():
        slot, uses = program.spec.slots[name], microbatches
        if stages > 1:
            is_once = slot.layer_axis is None or name in program.gathered
            uses = 1 if is_once else microbatches + stages - 1
        fsdp, own, tensor = _split(program, name, array.sharding)
        itemsize, size = _itemsize(program, array.dtype.itemsize), array.size / (tensor * own)
        # Sharded weights are all-gathered for the forward pass, and again for the backward one.
        each = array.dtype.itemsize if name in program.gathered else 2 * uses * itemsize
        weights += each * size * (1 - 1 / fsdp)
        if tensor > 1 and array.ndim > 1:
            across = array.size / (own * max(array.shape[-2:]))
            rest += 2 * vectors * across * itemsize * (1 - 1 / tensor)
        if gradient := program.gradient_shardings.get(name):
            # A reduce-scatter into shards, and one all-reduce of each among its replicas.
            shards = _split(program, name, gradient).fsdp
            holders = groups if slot.expert_axis is None else groups // axes.experts.width
            holders *= stages if slot.layer_axis is None else 1
            sums = uses * (1 - 1 / shards) + 2 / shards * (1 - shards / holders)
            rest += sums * size * trees.wide(array.dtype).itemsize
            if shards > fsdp:  # Under ZeRO 1, the updated shards are all-gathered.
                weights += size * array.dtype.itemsize * (1 - 1 / shards)
    return Traffic(weights, rest)


def step_cost(program: Program, microbatches: int, survey: Survey, sent: Traffic, more: int) -> int:
    """A guess at a step's time, in FLOPs, if it takes `more` forward passes than the one."""
    rows, stages = program.config.batch_size, program.site.axes.stages.width
    slots = rows + -rows % (microbatches * program.strategy.shards)
    work = survey.flops / len(program.strategy.devices) * slots / rows * (1 + more / 3)
    work *= (microbatches + stages - 1) / microbatches
    # Each further microbatch reads the weights twice, and adds to the gradients.
    held = 2 * trees.bytes_per_device(program.layout.params) + 3 * gradient_bytes(program)
    work += (microbatches - 1) * held * _FLOPS_PER_BYTE_READ
    return round(work + (sent.weights * _WAITING + sent.rest) * _FLOPS_PER_BYTE_SENT)


def island(device: jax.Device) -> int:
    """A device's TPU slice, or else its host. The links between those are the slow ones."""
    return getattr(device, "slice_index", 0) if device.platform == "tpu" else device.process_index


def shards_across_islands(program: Program) -> bool:
    """Whether weights or their gradients are sharded over those slow links."""
    layouts = {name: x.sharding for name, x in trees.named(program.layout.params).items()}
    layouts |= program.gradient_shardings
    if all(_split(program, name, x).fsdp == 1 for name, x in layouts.items()):
        return False
    mesh = program.strategy.mesh
    apart = [i for i, axis in enumerate(mesh.axis_names) if axis in ("replica", "stages")]
    group = mesh.devices[tuple(0 if i in apart else slice(None) for i in range(len(mesh.shape)))]
    return len(set(map(island, np.ravel(group)))) > 1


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
