"""Where the code that is being traced will run, for layers that choose a kernel."""

import dataclasses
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

    @property
    def tensor_width(self) -> int:
        return self.mesh.shape.get("tensor", 1) if self.mesh else 1


# None outside a trainer. JAX's caches know of it, so that a function which the user has jitted or
# checkpointed is traced anew for each site.
current = jax.make_user_context(None)
