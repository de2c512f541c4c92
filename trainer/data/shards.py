"""Which rows of a batch go to which device."""

import functools

import jax
import numpy as np

from meshfit import trees
from meshfit.strategies import Strategy
from meshfit.trees import Batch, Example


class Shards:
    """Pads a batch to whole rows per data-parallel shard and microbatch, and gives shard d the
    d-th run of rows. On the devices its arrays have the axes (shard, step, row, ...)."""

    def __init__(self, strategy: Strategy, batch_size: int, microbatches: int = 1) -> None:
        self.sharding = strategy.batch_sharding
        self.count = strategy.shards
        self.batch_size = batch_size
        self.rows = -(-batch_size // (self.count * microbatches)) * microbatches

    def local(self) -> list[int]:
        """The shards that this host's devices hold."""
        return list(self._slots)

    @functools.cached_property
    def _slots(self) -> dict[int, slice]:
        indices = self.sharding.addressable_devices_indices_map((self.count,)).values()
        shards = sorted({index[0].start or 0 for index in indices if index})
        return {shard: slice(i, i + 1) for i, shard in enumerate(shards)}

    def local_rows(self) -> np.ndarray:
        """This host's row numbers in the batch, with axes (shard, 1, row)."""
        return np.array(self.local())[:, None, None] * self.rows + np.arange(self.rows)

    def padded_rows(self, real: int) -> np.ndarray:
        """`local_rows` for a batch of `real` examples, with real rows repeated as padding."""
        rows = self.local_rows()
        return np.resize(rows[rows < real], rows.shape)  # The first row, if this host has none.

    def abstract(self, example: Example, steps: int = 1) -> Batch:
        """The shapes and shardings of a block of `steps` batches of such examples."""
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(
                (self.count, steps, self.rows, *x.shape), x.dtype, sharding=self.sharding
            ),
            example,
        )

    def place(self, block: Batch) -> Batch:
        """Hands each device its own shard of this host's arrays, which must not be reused."""
        slots = self._slots
        return jax.tree.map(
            lambda x: trees.from_host(
                (self.count, *x.shape[1:]), self.sharding, lambda at: x[slots[at[0].start or 0]]
            ),
            block,
        )
