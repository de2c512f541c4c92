"""Where the code that is being traced will run, for the step and the layers."""

import dataclasses
import math
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from meshfit.strategies import Strategy


@dataclasses.dataclass(frozen=True)
class Site:
    """What traced code needs to know of a strategy. It is hashable, so JAX's caches can use it."""

    # One of the devices. None in a trace that only counts, and is never compiled.
    device: Any = None
    # Set if arrays are global and span several devices.
    mesh: Mesh | None = None
    batch_axes: tuple[str, ...] = ()
    # Set if each device runs the code on its own rows: the axis that it is mapped over.
    axis_name: str | None = None
    # Whether the trace is only analysed. Layers then take a plain form with the same arithmetic.
    is_sketch: bool = False
    # The microbatches that a `Stack` sends through a pipeline's stages. None inside a stage.
    parts: int | None = 1

    @classmethod
    def of(cls, strategy: Strategy) -> "Site":
        if strategy.axis_name or len(strategy.devices) == 1:
            return cls(strategy.devices[0], axis_name=strategy.axis_name)
        return cls(strategy.devices[0], strategy.mesh, strategy.batch_axes)

    def width(self, *axes: str) -> int:
        """How many devices these mesh axes span. One that is not there counts as 1."""
        sizes = self.mesh.shape if self.mesh else {}
        return math.prod(sizes.get(axis, 1) for axis in axes)

    def axis(self, name: str) -> str | None:
        """`name` as an entry of a `PartitionSpec`."""
        return name if self.width(name) > 1 else None

    def pin_rows(self, array: jax.Array) -> jax.Array:
        """Asks for an activation to stay split by rows, and by positions under `sequence`."""
        if self.mesh is None or jax.sharding.get_abstract_mesh().manual_axes:
            return array
        free: list[Any] = [PartitionSpec.UNCONSTRAINED] * (array.ndim - 1)
        if has_length(array.shape, self.width("sequence")):
            free[0] = "sequence"
        spec = PartitionSpec(self.batch_axes, *free)
        return jax.lax.with_sharding_constraint(array, NamedSharding(self.mesh, spec))


SKETCH = Site(is_sketch=True)


def has_length(shape: tuple[int, ...], width: int) -> bool:
    """Whether `strategy.sequence` splits the second axis of an activation with this shape."""
    return len(shape) > 2 and shape[1] >= width > 1


# None outside a trainer. JAX's caches know of it, so that a function which the user has jitted or
# checkpointed is traced anew for each site.
current = jax.make_user_context(None)
