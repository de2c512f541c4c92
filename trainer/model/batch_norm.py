"""Makes BatchNorm see the whole batch, where code sees one device's rows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx

CLASSES = (nnx.BatchNorm, nn.BatchNorm)


def attributes(layer: Any, axis_name: str | None, is_masked: bool) -> dict[str, Any]:
    """The axes to average over: those of the user's own `vmap`, and the devices'."""
    named = layer.axis_name if isinstance(layer.axis_name, tuple | list) else [layer.axis_name]
    axes = [name for name in named if name != axis_name and _is_bound(name)]
    # Groups that are left over from the user's own pmap loop would be of other devices.
    groups = layer.axis_index_groups if axes else None
    if axis_name and not is_masked:
        axes.append(axis_name)
    return {"axis_name": tuple(axes) or None, "axis_index_groups": groups}


def call_masked(
    layer: Any, call: Callable[..., Any], axis_name: str, args: Any, kwargs: Any
) -> Any:
    """Flax would average each device's masked mean, however few rows it had. So every device
    normalises the whole batch, and keeps its own part."""
    kwargs = dict(kwargs)
    x, *rest = args or (kwargs.pop("x"),)
    axis = min(set(range(x.ndim)) - set(np.atleast_1d(layer.axis) % x.ndim))
    whole, kwargs["mask"] = (
        jax.lax.all_gather(part, axis_name, axis=axis, tiled=True)
        for part in (x, jnp.broadcast_to(kwargs["mask"], x.shape))
    )
    first = jax.lax.axis_index(axis_name) * x.shape[axis]
    return jax.lax.dynamic_slice_in_dim(call(whole, *rest, **kwargs), first, x.shape[axis], axis)


def _is_bound(axis_name: Any) -> bool:
    """False for None, and for a name left over from the user's own pmap loop."""
    try:
        return axis_name is not None and bool(jax.lax.axis_size(axis_name))
    except NameError:
        return False
