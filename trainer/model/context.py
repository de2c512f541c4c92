"""What traced user code is told about the step that it is in."""

import jax
import jax.numpy as jnp
from flax import nnx

from meshfit.errors import UsageError
from meshfit.trees import PyTree


class Context:
    """The `ctx` of `loss`, `outputs` and `after_update`.

    Attributes:
        training: False during evaluation and prediction. A Python bool.
        step: The number of batches done before this one. A traced integer.
        rngs: An `nnx.Rngs` that is fresh for each step.
    """

    def __init__(
        self, training: bool, step: jax.Array, key: jax.Array, rows: int | None = None
    ) -> None:
        self.training = training
        self.step = step
        self.rngs = nnx.Rngs(key)
        self._rows = rows

    @property
    def mask(self) -> jax.Array:
        """One bool per row. All are true, since a batch is never padded where code can see it."""
        if self._rows is None:
            raise UsageError("after_update has no batch, so ctx.mask and ctx.gather do not apply.")
        return jnp.ones(self._rows, bool)

    def gather(self, rows: PyTree) -> PyTree:
        """Returns `rows` as it is: a loss that reads other rows is always given the whole batch."""
        for array in jax.tree.leaves(rows):
            if jnp.shape(array)[:1] != self.mask.shape:
                raise UsageError(
                    f"ctx.gather got shape {jnp.shape(array)}, but the batch has {self._rows} "
                    "rows. Give it one leading row per example."
                )
        return rows
