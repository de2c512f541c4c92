"""Peak speed and memory of accelerators, from their makers' figures, by JAX's `device_kind`."""

import os
import re
from collections.abc import Mapping

import jax

# Patterns of whole words in a `device_kind`. The first that matches applies.
_TPU_GIB = {
    "TPU v4 lite": 8,
    "TPU v4": 32,
    "TPU v5( lite|e)": 16,
    "TPU v5p?": 95,
    "TPU v6( lite|e)": 32,
    "TPU7x?": 96,
}
_PEAK_FLOPS = {
    "TPU v4 lite": 137e12,
    "TPU v4": 275e12,
    "TPU v5( lite|e)": 197e12,
    "TPU v5p?": 459e12,
    "TPU v6( lite|e)": 918e12,
    "TPU7x?": 2307e12 / 2,  # JAX makes a device of each half of the chip.
    "T4": 65e12,  # In float16, since it has no bfloat16.
    "RTX 4090$": 165e12,  # With float32 sums. The laptop's and the 4090 D are slower chips.
    "A10": 125e12,
    "A100": 312e12,
    "L4": 121e12,
    "L40": 181e12,
    "L40S": 362e12,
    "H100 PCIe": 756e12,
    "H[12]00 NVL": 835e12,
    "G?H[12]00": 989e12,
    "B200": 2250e12,
    "GB200": 2500e12,
    "MI300X": 1307e12,
}


def _look_up(table: Mapping[str, float], kind: str) -> float | None:
    return next((value for name, value in table.items() if re.search(rf"\b{name}\b", kind)), None)


def peak_flops(kind: str) -> float | None:
    """Dense 16-bit FLOP/s of a `device_kind`. None if it is unknown, or a MIG slice."""
    return None if "MIG" in kind else _look_up(_PEAK_FLOPS, kind)


def lacks_bfloat16(device: jax.Device) -> bool:
    """Whether it is an NVIDIA GPU from before Ampere, such as a T4 or a V100."""
    return bool(re.fullmatch(r"[1-7]\.\d", str(getattr(device, "compute_capability", ""))))


def tpu_memory(kind: str) -> int | None:
    return int(gibibytes * 2**30) if (gibibytes := _look_up(_TPU_GIB, kind)) else None


def memory_limit(device: jax.Device, devices_on_host: int) -> int | None:
    """The bytes that one device can hold. Virtual CPU devices share the host's memory."""
    if device.platform == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // devices_on_host
    return (device.memory_stats() or {}).get("bytes_limit")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether XLA failed to allocate, which only the error's text shows."""
    return "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)
