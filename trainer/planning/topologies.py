"""Compiling for GPUs or a TPU slice that are not there."""

import importlib.util
import os
import re
from typing import NamedTuple

import jax
from jax.experimental import topologies

from meshfit.cluster import hardware
from meshfit.errors import UsageError, suggest


class Card(NamedTuple):
    """What the GPU compiler needs to know of a model of GPU."""

    name: str
    capability: tuple[int, int]
    cores: int  # Streaming multiprocessors.
    units_per_core: int  # For float32.
    shared_kib: int  # For each core.
    cache_mib: int
    gigahertz: float
    memory_bytes: int
    gb_per_second: int
    threads_per_core: int = 2048

    def target_config(self) -> str:
        """XLA's `GpuTargetConfigProto`, as text."""
        major, minor = self.capability
        features = "ACCELERATED_FEATURES" if major >= 9 else "NONE"
        block_kib = self.shared_kib - (major >= 8)  # From Ampere on, CUDA keeps 1 KiB for itself.
        return f"""
            platform_name: "CUDA"
            device_description_str: "{self.name}"
            dnn_version_info {{ major: 9 minor: 10 }}
            gpu_device_info {{
                cuda_compute_capability {{
                    major: {major} minor: {minor} feature_extension: {features}
                }}
                driver_version: "13.0.0"
                runtime_version: "12.9.0"
                core_count: {self.cores}
                fpus_per_core: {self.units_per_core}
                clock_rate_ghz: {self.gigahertz}
                device_memory_size: {self.memory_bytes}
                memory_bandwidth: {self.gb_per_second * 10**9}
                l2_cache_size: {self.cache_mib * 2**20}
                shared_memory_per_core: {self.shared_kib * 1024}
                shared_memory_per_block_optin: {block_kib * 1024}
                shared_memory_per_block: {48 * 1024}
                registers_per_core_limit: {2**16}
                registers_per_block_limit: {2**16}
                threads_per_warp: 32
                threads_per_block_limit: 1024
                threads_per_core_limit: {self.threads_per_core}
                block_dim_limit_x: {2**31 - 1}
                block_dim_limit_y: {2**16 - 1}
                block_dim_limit_z: {2**16 - 1}
            }}
        """


CARDS = {
    "t4": Card("Tesla T4", (7, 5), 40, 64, 64, 4, 1.59, 15_843_721_216, 320, 1024),
    "l4": Card("NVIDIA L4", (8, 9), 58, 128, 100, 48, 2.04, 23_612_293_120, 300, 1536),
    "a10": Card("NVIDIA A10", (8, 6), 72, 128, 100, 6, 1.695, 23_609_475_072, 600, 1536),
    "rtx4090": Card(
        "NVIDIA GeForce RTX 4090", (8, 9), 128, 128, 100, 72, 2.52, 25_250_627_584, 1008, 1536
    ),
    "a100-40": Card("NVIDIA A100-SXM4-40GB", (8, 0), 108, 64, 164, 40, 1.41, 42_298_834_944, 1555),
    "a100": Card("NVIDIA A100-SXM4-80GB", (8, 0), 108, 64, 164, 40, 1.41, 85_100_068_864, 2039),
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 128, 228, 50, 1.98, 84_942_979_072, 3352),
    "h200": Card("NVIDIA H200", (9, 0), 132, 128, 228, 50, 1.98, 151_397_597_184, 4800),
    "b200": Card("NVIDIA B200", (10, 0), 148, 128, 228, 126, 1.965, 191_502_876_672, 7672),
}
_FORMS = (
    f"Write GPUs as card:nodesxGPUs, like 'h100:2x8', with the card one of {', '.join(CARDS)}; or "
    "a TPU slice like 'v5e:4x4', 'v6e:8x8' or 'v5p:2x2x4'."
)
_MOST_GPUS = 2**16


def absent_devices(topology: str) -> list[jax.Device]:
    """Devices that can be compiled for but not run on, for "h100:2x8" or "v5e:4x4"."""
    kind, _, shape = str(topology).strip().lower().partition(":")
    if kind in CARDS:
        return _gpus(topology, kind, shape)
    if re.match(r"v\d[a-z]*(\b|_)|tpu", kind):
        return _tpus(topology)
    raise UsageError(f"topology={topology!r} names no known card. {suggest(kind, CARDS)} {_FORMS}")


def absent_memory(device: jax.Device) -> int | None:
    cards = {card.name: card.memory_bytes for card in CARDS.values()}
    return cards.get(device.device_kind) or hardware.tpu_memory(device.device_kind)


def _gpus(topology: str, card: str, shape: str) -> list[jax.Device]:
    counts = re.fullmatch(r"([1-9]\d{0,5})x([1-9]\d{0,5})", shape)
    nodes, each = map(int, counts.groups()) if counts else (0, 0)
    if not 0 < nodes * each <= _MOST_GPUS:
        raise UsageError(
            f"topology={topology!r} must give the nodes and the GPUs in each, as in '{card}:1x8' "
            f"for one node of eight, and at most {_MOST_GPUS:,} in all."
        )
    if not any(map(importlib.util.find_spec, ("jax_cuda12_plugin", "jax_cuda13_plugin"))):
        raise UsageError(
            f"Planning for topology {topology!r} needs the GPU compiler, which runs on Linux with "
            "no GPU. Install meshfit's plan-cuda extra (pip install '.[plan-cuda]' in its folder)."
        )
    options = {"target_config": CARDS[card].target_config(), "topology": f"{nodes}x1x{each}"}
    try:
        return topologies.get_topology_desc(platform="cuda", **options).devices
    except NotImplementedError:
        raise UsageError(
            "JAX has left the GPU compiler out, as it found no CUDA libraries. "
            "Set JAX_PLATFORMS=cpu before importing jax, as `meshfit plan --topology` does."
        ) from None


def _tpus(topology: str) -> list[jax.Device]:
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
    """The bytes that a program needs, arguments included, from the TPU compiler's error text."""
    size = re.search(r"(?:HLO temporaries \(|Used )([\d.]+)([GT])", message)
    return int(float(size[1]) * 2 ** {"G": 30, "T": 40}[size[2]]) if size else None
