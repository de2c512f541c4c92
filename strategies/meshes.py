"""Arranges devices so that the busiest collectives use the fastest links."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from meshfit.configs.errors import UsageError
from meshfit.strategies.layouts import Widths

AXES = ("replica", "data", "tensor")


def make_mesh(devices: Sequence[Any], widths: Widths) -> Mesh:
    """A (replica, data, tensor) mesh. Replicas span hosts or slices; tensor groups are closest."""
    count = len(devices)
    if count % widths.product:
        options = ", ".join(str(n) for n in range(1, count + 1) if count % n == 0)
        given = " × ".join(f"strategy.{key}={n}" for key, n in vars(widths).items())
        raise UsageError(
            f"{given} does not divide the {count} devices. Their product must be one of {options}."
        )
    shape = (widths.replicas, count // widths.product, widths.tensor)
    return Mesh(_arrange(devices, shape), AXES)


def _arrange(devices: Sequence[Any], shape: tuple[int, int, int]) -> np.ndarray:
    if devices[0].platform == "tpu":
        slices = len({getattr(device, "slice_index", 0) for device in devices})
        try:
            if slices == 1:
                return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
            across = (slices, 1, 1) if shape[0] % slices == 0 else (1, slices, 1)
            within = tuple(size // parts for size, parts in zip(shape, across, strict=True))
            return mesh_utils.create_hybrid_device_mesh(
                within, across, devices, allow_split_physical_axes=True
            )
        except (ValueError, AssertionError, NotImplementedError):
            pass  # A hand-picked subset of a slice has no torus to follow.
    return np.array(sorted(devices, key=lambda d: (d.process_index, d.id))).reshape(shape)
