"""Where the code that is being traced will run, for the step and the layers."""

import dataclasses
import math
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from meshfit.strategies import Strategy
from meshfit.strategies.arrangements import Axes


@dataclasses.dataclass(frozen=True)
class Site:
    """What traced code needs to know of a strategy. It is hashable, so JAX's caches can use it."""

    # One of the devices. None in a trace that only counts, and is never compiled.
    device: Any = None
    # Set if arrays are global and span several devices.
    mesh: Mesh | None = None
    batch_axes: tuple[str, ...] = ()
    axes: Axes = dataclasses.field(default_factory=Axes)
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
        return cls(strategy.devices[0], strategy.mesh, strategy.batch_axes, strategy.axes)

    @property
    def shards(self) -> int:
        """How many ways the rows of a global array are split."""
        return math.prod(self.mesh.shape[axis] for axis in self.batch_axes) if self.mesh else 1

    def pin_rows(self, array: jax.Array) -> jax.Array:
        """Asks for an activation to stay split by rows, and by positions under `sequence`."""
        if self.mesh is None or jax.sharding.get_abstract_mesh().manual_axes:
            return array
        free: list[Any] = [PartitionSpec.UNCONSTRAINED] * (array.ndim - 1)
        if has_length(array.shape, self.axes.sequence.width):
            free[0] = self.axes.sequence.name
        spec = PartitionSpec(self.batch_axes, *free)
        return jax.lax.with_sharding_constraint(array, NamedSharding(self.mesh, spec))


SKETCH = Site(is_sketch=True)


def has_length(shape: tuple[int, ...], width: int) -> bool:
    """Whether `strategy.sequence` splits the second axis of an activation with this shape."""
    return len(shape) > 2 and shape[1] >= width > 1


# None outside a trainer. JAX's caches know of it, so that a function which the user has jitted or
# checkpointed is traced anew for each site.
current = jax.make_user_context(None)
