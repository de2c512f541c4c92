"""Where the code that is being traced will run, for layers that choose a kernel."""

import dataclasses
import math
from typing import Any

import jax
from jax.sharding import Mesh


@dataclasses.dataclass(frozen=True)
class Site:
    # One of the devices. None in a trace that only counts, and is never compiled.
    device: Any = None
    # Set if arrays are global and span several devices.
    mesh: Mesh | None = None
    batch_axes: tuple[str, ...] = ()
    # Mesh axes that a plug-in strategy happens to have named as one of meshfit's widths.
    foreign: tuple[str, ...] = ()
    # Whether the trace is only looked at. Its rows may be far more than an index can count.
    is_sketch: bool = False
    # The parts that a `Stack` sends through the stages. None inside a stage.
    parts: int | None = 1

    def width(self, *axes: str) -> int:
        """How many devices these mesh axes span. One that is not there counts as 1."""
        sizes = self.mesh.shape if self.mesh else {}
        return math.prod(sizes.get(axis, 1) for axis in axes if axis not in self.foreign)

    def axis(self, name: str) -> str | None:
        """`name` as an entry of a `PartitionSpec`."""
        return name if self.width(name) > 1 else None


# None outside a trainer. JAX's caches know of it, so that a function which the user has jitted or
# checkpointed is traced anew for each site.
current = jax.make_user_context(None)
