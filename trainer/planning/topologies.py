"""Compiling for GPUs or a TPU slice that are not there."""

import importlib.util
import os
import re
from typing import Any

from jax.experimental import topologies

from meshfit.cluster import hardware
from meshfit.errors import UsageError, suggest
from meshfit.planning.cards import CARDS

_FORMS = (
    f"Write GPUs as card:nodesxGPUs, like 'h100:2x8', with the card one of {', '.join(CARDS)}; or "
    "a TPU slice like 'v5e:4x4', 'v6e:8x8' or 'v5p:2x2x4'."
)
_MOST_GPUS = 2**16


def absent_devices(topology: str) -> list[Any]:
    kind, _, shape = str(topology).strip().lower().partition(":")
    if kind in CARDS:
        return _gpus(topology, kind, shape)
    if re.match(r"v\d[a-z]*(\b|_)|tpu", kind):
        return _tpus(topology)
    raise UsageError(f"topology={topology!r} names no known card. {suggest(kind, CARDS)} {_FORMS}")


def absent_memory(device: Any) -> int | None:
    cards = {card.name: card.memory_bytes for card in CARDS.values()}
    return cards.get(device.device_kind) or hardware.tpu_memory(device.device_kind)


def _gpus(topology: str, card: str, shape: str) -> list[Any]:
    counts = re.fullmatch(r"([1-9]\d{0,5})x([1-9]\d{0,5})", shape)
    if not counts or int(counts[1]) * int(counts[2]) > _MOST_GPUS:
        raise UsageError(
            f"topology={topology!r} must give the nodes and the GPUs in each, as in '{card}:1x8' "
            f"for one node of eight, and at most {_MOST_GPUS:,} in all."
        )
    if not any(map(importlib.util.find_spec, ("jax_cuda12_plugin", "jax_cuda13_plugin"))):
        raise UsageError(
            f"Planning for topology {topology!r} needs the GPU compiler, which runs on Linux with "
            "no GPU. Install meshfit's plan-cuda extra (pip install '.[plan-cuda]' in its folder)."
        )
    try:
        return topologies.get_topology_desc(
            platform="cuda",
            target_config=CARDS[card].target_config(),
            topology=f"{counts[1]}x1x{counts[2]}",
        ).devices
    except NotImplementedError:
        raise UsageError(
            "JAX has left the GPU compiler out, as it found no CUDA libraries. "
            "Set JAX_PLATFORMS=cpu before importing jax, as `meshfit plan --topology` does."
        ) from None


def _tpus(topology: str) -> list[Any]:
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
    try:
        return list(topologies.get_topology_desc(topology, "tpu").devices)
    except Exception as error:
        raise UsageError(
            f"topology={topology!r} is not a slice that the TPU compiler knows ({error!s:.200}). "
            + _FORMS
        ) from None


def refused_bytes(message: str) -> int | None:
    """What a program needs, from the TPU compiler's refusal. Its "temporaries" count arguments."""
    size = re.search(r"(?:HLO temporaries \(|Used )([\d.]+)([GT])", message)
    return int(float(size[1]) * 2 ** {"G": 30, "T": 40}[size[2]]) if size else None
