"""Compiles a step that will not be run, to learn what it needs."""

from typing import Any

import jax
import numpy as np

from meshfit.data.shards import Shards
from meshfit.step.program import Program
from meshfit.strategies.xla_options import unless_set_by_user


def lower_step(program: Program, example: Any, steps_per_call: int) -> Any:
    """The very function that `fit` calls, lowered from shapes alone."""
    config, strategy = program.config, program.strategy
    block = Shards(strategy, config.batch_size, config.microbatches).abstract(
        example, steps_per_call
    )
    span = jax.ShapeDtypeStruct((2,), np.int32, sharding=strategy.replicated)
    return program.compile_steps(example).lower(
        program.layout, block, span if steps_per_call > 1 else None
    )


def compile_alone(lowered: Any, platform: str) -> Any:
    """Needs no other host, and times no kernel on the device."""
    if platform != "gpu":
        return lowered.compile()
    # Hosts share out autotuning, so one that compiles alone would wait a day for the others.
    alone = {"xla_gpu_shard_autotuning": False}
    return lowered.compile(alone | unless_set_by_user({"xla_gpu_autotune_level": 0}))


def compiled_peak(compiled: Any, platform: str) -> int:
    usage = compiled.memory_analysis()
    total = usage.argument_size_in_bytes + usage.temp_size_in_bytes
    total += usage.output_size_in_bytes - usage.alias_size_in_bytes
    # For a TPU, that sum is well above the buffers that the compiler assigns, and its own peak is
    # close to them. For a CPU, its own peak leaves out the temporaries.
    on_host = usage.host_argument_size_in_bytes + usage.host_temp_size_in_bytes
    if platform == "tpu" and not on_host:  # Its own peak would count those too.
        return usage.peak_memory_in_bytes or total
    return total + on_host if platform == "cpu" else total
