"""Compiles a step that will not be run, to learn what it needs."""

import jax
import numpy as np
from jax.stages import Compiled, Lowered

from meshfit.data.shards import Shards
from meshfit.step.program import Program
from meshfit.strategies.xla_options import unless_set_by_user
from meshfit.trees import Example


def lower_step(program: Program, example: Example, steps_per_call: int) -> Lowered:
    """The very function that `fit` calls, lowered from shapes alone."""
    config, strategy = program.config, program.strategy
    shards = Shards(strategy, config.batch_size, config.microbatches)
    span = jax.ShapeDtypeStruct((2,), np.int32, sharding=strategy.replicated)
    arguments = shards.abstract(example, steps_per_call), span if steps_per_call > 1 else None
    return program.compile_steps(example).lower(program.layout, *arguments)


def compile_alone(lowered: Lowered, platform: str) -> Compiled:
    """Compiles without the other hosts, and without autotuning kernels on the device."""
    if platform != "gpu":
        return lowered.compile()
    # Hosts share out autotuning, so one that compiles alone would wait a day for the others.
    alone = {"xla_gpu_shard_autotuning": False}
    return lowered.compile(alone | unless_set_by_user({"xla_gpu_autotune_level": 0}))


def compiled_peak(compiled: Compiled, platform: str) -> int:
    """The most bytes that a compiled step holds on one device."""
    usage = compiled.memory_analysis()
    assert usage
    total = usage.argument_size_in_bytes + usage.temp_size_in_bytes
    total += usage.output_size_in_bytes - usage.alias_size_in_bytes
    # For a TPU, that sum is well above the buffers that the compiler assigns, and its own peak is
    # close to them. For a CPU, its own peak leaves out the temporaries.
    on_host = usage.host_argument_size_in_bytes + usage.host_temp_size_in_bytes
    if platform == "tpu" and not on_host:  # Its own peak would count those too.
        return usage.peak_memory_in_bytes or total
    return total + on_host if platform == "cpu" else total
