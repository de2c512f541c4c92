"""Where the code that is being traced will run: its devices, mesh and mapped axis."""

import dataclasses
import math

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from meshfit.strategies import Strategy
from meshfit.strategies.arrangements import Axes
from meshfit.trees import PyTree


@dataclasses.dataclass(frozen=True)
class Site:
    """What traced code needs to know of a strategy. It is hashable, so JAX's caches can use it."""

    # One of the devices. None in a trace that is analysed for no device in particular.
    device: jax.Device | None = None
    # Set if arrays are global and span several devices.
    mesh: Mesh | None = None
    batch_axes: tuple[str, ...] = ()
    axes: Axes = dataclasses.field(default_factory=Axes)
    # Set if each device runs the code on its own rows, as under pmap: the mapped axis.
    axis_name: str | None = None
    # Whether the trace is only analysed. Layers then take a plain form with the same arithmetic.
    is_sketch: bool = False
    # How many microbatches a `Stack` sends through a pipeline. None inside a stage.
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

    def spread_over_stages(self, rows: int) -> "Site":
        """For the work outside a pipeline, which its stages share out by rows if they can."""
        name, width = self.axes.stages
        if name is None or rows % (self.shards * width):
            return self
        return dataclasses.replace(self, batch_axes=(*self.batch_axes, name))

    @property
    def in_a_stage(self) -> "Site":
        """For the work inside a pipeline, where every stage sees every row."""
        axes = tuple(axis for axis in self.batch_axes if axis != self.axes.stages.name)
        return dataclasses.replace(self, batch_axes=axes, parts=None)

    @property
    def is_global(self) -> bool:
        """Whether arrays span several devices here, which inside a `shard_map` they do not."""
        return self.mesh is not None and not jax.sharding.get_abstract_mesh().manual_axes

    def constrain(self, tree: PyTree, *axes: object) -> PyTree:
        """Asks the compiler to lay out each array as `PartitionSpec(*axes)`."""
        assert self.mesh
        sharding = NamedSharding(self.mesh, PartitionSpec(*axes))
        return jax.lax.with_sharding_constraint(tree, sharding)

    def pin_rows(self, array: jax.Array) -> jax.Array:
        """Asks for an activation to stay split by rows, and by positions under `sequence`."""
        if not self.is_global:
            return array
        others: list[object] = [PartitionSpec.UNCONSTRAINED] * (array.ndim - 1)
        if has_length(array.shape, self.axes.sequence.width):
            others[0] = self.axes.sequence.name
        return self.constrain(array, self.batch_axes, *others)


SKETCH = Site(is_sketch=True)
# The site of the trace in progress, or None outside a trainer. It is in the key of JAX's caches, so
# a function that the user has jitted or checkpointed is traced anew for each site.
current = jax.make_user_context(None)


def has_length(shape: tuple[int, ...], width: int) -> bool:
    """Whether `strategy.sequence=width` splits the second axis of an activation of this shape."""
    return len(shape) > 2 and shape[1] >= width > 1
