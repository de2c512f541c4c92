"""What traced user code is told about the step that it is in."""

import functools
from typing import Any

import jax
from flax import nnx

from meshfit.configs.errors import UsageError
from meshfit.mean import Rows
from meshfit.strategies import Strategy


class Context:
    """The `ctx` of `loss`, `outputs` and `after_update`.

    Attributes:
        training: False during evaluation and prediction. A Python bool.
        step: The number of batches done before this one. A traced integer.
    """

    def __init__(
        self,
        training: bool,
        step: jax.Array,
        key: jax.Array,
        mask: jax.Array | None = None,
        strategy: Strategy | None = None,
        microbatches: int = 1,
    ) -> None:
        self.training = training
        self.step = step
        self._mask = mask
        self._strategy = strategy
        self._microbatches = microbatches
        self._gathered: tuple[Any, int] | None = None
        self._mask_read = False
        self.rngs = nnx.Rngs(key)

    @property
    def mask(self) -> jax.Array:
        """One bool per row, false on padding. Only a loss that couples examples needs it."""
        self._mask_read = True
        return self._rows().mask

    def gather(self, rows: Any) -> Any:
        """The whole batch's rows of an array, or of each array in a pytree, differentiably.

        Padding rows are among them; `ctx.gather(ctx.mask)` says which.
        """
        if self._microbatches > 1:
            raise UsageError(
                f"ctx.gather needs the whole batch at once, but microbatches={self._microbatches}. "
                "Set microbatches=1; remat and more devices also save memory."
            )
        return jax.tree.map(functools.partial(self._gather, len(self._rows().mask)), rows)

    def _gather(self, count: int, rows: jax.Array) -> jax.Array:
        if rows.shape[:1] != (count,):
            raise UsageError(
                f"ctx.gather got shape {rows.shape}, but the batch has {count} rows here. "
                "Give it one leading row per example."
            )
        whole = self._strategy.gather(rows) if self._strategy else rows
        self._gathered = (self._strategy.first_shard() * count if self._strategy else 0, len(whole))
        return whole

    def _rows(self) -> Rows:
        if self._mask is None:
            raise UsageError("after_update has no batch, so ctx.mask and ctx.gather do not apply.")
        return Rows(self._mask, self._gathered)

    @property
    def _gathered_blindly(self) -> bool:
        return self._gathered is not None and not self._mask_read
