"""Arranges devices so that the busiest collectives use the fastest links."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from meshfit.errors import UsageError
from meshfit.strategies.arrangements import DECLARED_WIDTHS, Widths, nearest_widths

# The axes of these meshes that a batch's rows may be split over.
ROW_AXES = ("replica", "data", "experts")


def make_mesh(devices: Sequence[jax.Device], widths: Widths) -> Mesh:
    """A mesh whose axes go from the least traffic, across hosts or slices, to the most."""
    _check(len(devices), widths)
    sizes = {
        "replica": widths.replicas,
        "stages": widths.stages,
        "data": len(devices) // widths.product,
        "experts": widths.experts,
        "sequence": widths.sequence,
        "tensor": widths.tensor,
    }
    sizes = {axis: size for axis, size in sizes.items() if size > 1 or axis not in DECLARED_WIDTHS}
    return Mesh(_arrange(devices, tuple(sizes.values())), tuple(sizes))


def _check(count: int, widths: Widths) -> None:
    if count % widths.product == 0:
        return
    given = widths.used
    # Blame a width that can be corrected alone; of those, one that does not divide by itself.
    key = min(given, key=lambda k: (count * given[k] % widths.product > 0, count % given[k] == 0))
    others = widths.product // given[key]
    advice = "" if count % others else f" {nearest_widths(key, given[key], count // others)}"
    options = ", ".join(str(n) for n in range(1, count + 1) if count % n == 0)
    raise UsageError(
        f"{' × '.join(f'strategy.{k}={n}' for k, n in given.items())} does not divide the {count} "
        f"devices. The widths' product must be one of {options}.{advice}"
    )


def _arrange(devices: Sequence[jax.Device], shape: tuple[int, ...]) -> np.ndarray:
    if devices[0].platform == "tpu":
        slices = len({getattr(device, "slice_index", 0) for device in devices})
        try:
            if slices == 1:
                return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
            across, left = [], slices
            for size in shape:
                across.append(math.gcd(size, left))
                left //= across[-1]
            within = tuple(size // n for size, n in zip(shape, across, strict=True))
            return mesh_utils.create_hybrid_device_mesh(
                within, across, devices, allow_split_physical_axes=True
            )
        except (ValueError, AssertionError, NotImplementedError):
            pass  # A hand-picked subset of a slice has no torus to follow.
    return np.array(sorted(devices, key=lambda d: (d.process_index, d.id))).reshape(shape)
