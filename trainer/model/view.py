"""A strategy as traced code meets it: which rows are in sight, and how to reach the others."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from meshfit import trees
from meshfit.model.site import Site
from meshfit.strategies import Strategy
from meshfit.strategies.layouts import SPLITS


class View:
    """The whole batch on no devices in particular, for traces that are never run."""

    # What BatchNorm has to average over.
    axis_name: str | None = None
    draws_per_device = False
    shards = 1
    strategy: Strategy | None = None

    def __init__(self, device: Any = None) -> None:
        self.site = Site(device, is_sketch=True)

    def sum(self, tree: Any) -> Any:
        """Turns sums over the rows in sight into sums over the whole batch."""
        return tree

    def gather(self, rows: jax.Array) -> jax.Array:
        return rows

    def max(self, array: jax.Array) -> jax.Array:
        return array

    def first_shard(self) -> Any:
        return 0

    def constrain(self, tree: Any, shardings: Any) -> Any:
        return tree

    def pin_rows(self, array: jax.Array) -> jax.Array:
        """Asks for an activation to stay split by rows, and by positions if they are shared."""
        return array

    def key(self, key: jax.Array) -> jax.Array:
        """The key for the rows in sight."""
        return key

    def agree(self, written: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        """One value for each variable that was written from the rows in sight."""
        return dict(written)

    def pads(self, batch_size: int, microbatches: int) -> bool:
        return False

    def hides_rows(self, batch_size: int, microbatches: int) -> bool:
        """Whether one call of the loss sees anything but exactly the batch's rows."""
        is_split = microbatches > 1 or (self.draws_per_device and self.shards > 1)
        return is_split or self.pads(batch_size, microbatches)


class _Global(View):
    """Arrays span the devices, and the compiler splits the work."""

    strategy: Strategy

    def __init__(self, strategy: Strategy) -> None:
        self.strategy, self.shards = strategy, strategy.shards
        mesh = strategy.mesh if len(strategy.devices) > 1 else None
        unset = (key for key in SPLITS if strategy.options[key] == 1)
        foreign = tuple(key for key in unset if key not in strategy.batch_axes)
        self.site = Site(strategy.devices[0], mesh, strategy.batch_axes, foreign)

    def sum(self, tree: Any) -> Any:
        return self.strategy.sum(tree)

    def gather(self, rows: jax.Array) -> jax.Array:
        return self.strategy.gather(rows)

    def first_shard(self) -> Any:
        return self.strategy.first_shard()

    def constrain(self, tree: Any, shardings: Any) -> Any:
        return self.strategy.constrain(tree, shardings)

    def pin_rows(self, array: jax.Array) -> jax.Array:
        free: list[Any] = [PartitionSpec.UNCONSTRAINED] * (array.ndim - 1)
        if has_length(array.shape, self.site.width("sequence")):
            free[0] = "sequence"
        spec = PartitionSpec(self.strategy.batch_axes, *free)
        return self.constrain(array, NamedSharding(self.strategy.mesh, spec))

    def pads(self, batch_size: int, microbatches: int) -> bool:
        return batch_size % (self.shards * microbatches) != 0


class _Mapped(_Global):
    """Each device runs the code on its own rows."""

    draws_per_device = True

    def __init__(self, strategy: Strategy) -> None:
        super().__init__(strategy)
        self.axis_name, self.site = strategy.axis_name, Site(strategy.devices[0])

    def max(self, array: jax.Array) -> jax.Array:
        return jax.lax.pmax(array, self.axis_name)

    def key(self, key: jax.Array) -> jax.Array:
        return jax.random.fold_in(key, jax.lax.axis_index(self.axis_name))

    def agree(self, written: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        def one_value(x: jax.Array) -> jax.Array:
            if trees.is_key(x):
                return x
            if jnp.issubdtype(x.dtype, jnp.inexact):
                wide = x.astype(trees.wide(x.dtype))
                return (self.sum(wide) / self.shards).astype(x.dtype)
            return self.sum(jnp.where(self.first_shard() == 0, x, 0)).astype(x.dtype)

        return {name: one_value(x) for name, x in written.items()}


def view_of(strategy: Strategy | None) -> View:
    if strategy is None:
        return View()
    return _Mapped(strategy) if strategy.axis_name else _Global(strategy)


def has_length(shape: tuple[int, ...], width: int) -> bool:
    """Whether `strategy.sequence` splits the second axis of an activation with this shape."""
    return len(shape) > 2 and shape[1] >= width > 1
