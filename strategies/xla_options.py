"""Options for XLA, given to meshfit's own compiles and never to the process."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

# By default, XLA merges nearly all gradients into one reduce-scatter after the backward pass, and
# until then every GPU holds all of them whole.
SCATTER_EARLY = {
    "xla_gpu_reduce_scatter_combine_threshold_bytes": 4 * 2**20,
    "xla_gpu_enable_latency_hiding_scheduler": True,
}


def for_one_cpu() -> dict[str, Any]:
    """Options that pick Eigen's matmuls, which beat YNNPACK's when a device has all the cores."""
    if jax.__version_info__ >= (0, 11):  # XLA refuses an option that it has dropped.
        return {}
    return {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"}


def unless_set_by_user(options: Mapping[str, Any]) -> dict[str, Any]:
    """`options`, less those in XLA_FLAGS, which an option would otherwise override."""
    flags = os.environ.get("XLA_FLAGS", "").strip()
    if flags and not flags.startswith("-"):  # XLA takes that for the name of a file of flags.
        flags = Path(flags).read_text()
    theirs = re.findall(r"--(\w+)", flags)
    return {name: value for name, value in options.items() if name not in theirs}
