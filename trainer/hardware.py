"""Makers' figures for accelerators, by JAX's `device_kind`."""

import os
from typing import Any

# Dense bfloat16 operations per second. The first name that the kind contains applies.
_PEAK_FLOPS = {
    "TPU v4": 275e12,
    "TPU v5 lite": 197e12,
    "TPU v5": 459e12,
    "TPU v6 lite": 918e12,
    "A100": 312e12,
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H200 NVL": 835e12,
    "H100": 989e12,
    "H200": 989e12,
}
_TPU_GIB = {"TPU v4": 32, "TPU v5 lite": 16, "TPU v5": 95, "TPU v6 lite": 32}


def peak_flops(kind: str) -> float | None:
    return next((peak for name, peak in _PEAK_FLOPS.items() if name in kind), None)


def memory_limit(device: Any, devices_on_host: int, is_present: bool) -> int | None:
    """The bytes that one device can hold. Virtual CPU devices share the host's memory."""
    if not is_present:
        return next((n * 2**30 for name, n in _TPU_GIB.items() if name in device.device_kind), None)
    if device.platform == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // devices_on_host
    return (device.memory_stats() or {}).get("bytes_limit")
