"""Compiling for a TPU slice that is not there."""

import importlib.util
import os
import re
from typing import Any

from meshfit.configs.errors import UsageError


def absent_devices(topology: str) -> list[Any]:
    if not importlib.util.find_spec("libtpu"):
        raise UsageError(
            f"Planning for topology {topology!r} needs the TPU compiler, which runs on any Linux "
            "x86 machine. Install meshfit's tpu extra (pip install '.[tpu]' in its folder)."
        )
    # Without these, libtpu asks a cloud metadata host who it is, and complains at length.
    for name, value in {
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": "v5litepod-4",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_STDERR_LOG_LEVEL": "3",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }.items():
        os.environ.setdefault(name, value)
    from jax.experimental import topologies

    try:
        return list(topologies.get_topology_desc(topology, "tpu").devices)
    except Exception as error:
        raise UsageError(
            f"topology={topology!r} is not a slice that the TPU compiler knows ({error!s:.200}). "
            "Write it like 'v5e:4x4', 'v6e:8x8' or 'v5p:2x2x4'."
        ) from None


def refused_bytes(message: str) -> int | None:
    """What a program needs, from the TPU compiler's refusal. Its "temporaries" count arguments."""
    size = re.search(r"(?:HLO temporaries \(|Used )([\d.]+)([GT])", message)
    return int(float(size[1]) * 2 ** {"G": 30, "T": 40}[size[2]]) if size else None
