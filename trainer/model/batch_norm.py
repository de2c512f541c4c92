"""Makes BatchNorm see the whole batch, where code sees one device's rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from flax import linen as nn
from flax import nnx

CLASSES = (nnx.BatchNorm, nn.BatchNorm)


def attributes(layer: Any, axis_name: str | None) -> dict[str, Any]:
    """The axes to average over: those of the user's own `vmap`, and the devices'."""
    named = layer.axis_name if isinstance(layer.axis_name, tuple | list) else [layer.axis_name]
    axes = [name for name in named if name != axis_name and _is_bound(name)]
    # Groups that are left over from the user's own pmap loop would be of other devices.
    groups = layer.axis_index_groups if axes else None
    if axis_name:
        axes.append(axis_name)
    return {"axis_name": tuple(axes) or None, "axis_index_groups": groups}


def measures(layer: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether a call computes statistics from its input, as in training."""
    given = kwargs.get("use_running_average", args[1] if len(args) > 1 else None)
    return not (layer.use_running_average if given is None else given)


def _is_bound(axis_name: Any) -> bool:
    """False for None, and for a name left over from the user's own pmap loop."""
    try:
        return axis_name is not None and bool(jax.lax.axis_size(axis_name))
    except NameError:
        return False
