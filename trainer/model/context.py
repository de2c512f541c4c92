"""What traced user code is told about the step that it is in."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.extend import core

from meshfit.errors import UsageError
from meshfit.metrics.mean import Rows
from meshfit.model.view import view_of
from meshfit.strategies import Strategy


class Microbatch(NamedTuple):
    """One part of a batch, in one pass over the parts."""

    number: Any
    parts: int
    # What each call of `gather` returns. None in the pass that finds that out.
    wholes: Sequence[jax.Array] | None
    given: list[jax.Array]  # Gains the rows that each call is given.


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
        microbatch: Microbatch | None = None,
    ) -> None:
        self.training = training
        self.step = step
        self._mask = mask
        self._view = view_of(strategy)
        self._microbatch = microbatch
        self._lacks_rows = microbatches > 1 and microbatch is None  # One that a user made.
        self._trace = core.get_opaque_trace_state()
        self._gathered: tuple[Any, int] | None = None
        self._mask_read = False
        self._summed = False
        self.rngs = nnx.Rngs(key)

    @property
    def mask(self) -> jax.Array:
        """One bool per row, false on padding. Only a loss that couples examples needs it."""
        self._mask_read = True
        return rows_of(self).mask

    def gather(self, rows: Any) -> Any:
        """The whole batch's rows of an array, or of each array in a pytree, differentiably.

        Padding rows are among them; `ctx.gather(ctx.mask)` says which.
        """
        if self._lacks_rows:
            raise UsageError("A Context of your own cannot gather over microbatches. Give it 1.")
        if self._microbatch and core.get_opaque_trace_state() != self._trace:
            raise UsageError(
                "With microbatches, ctx.gather cannot be called inside a JAX transform, such as "
                "grad, scan or remat. Call it from the loss itself, or set microbatches=1."
            )
        return jax.tree.map(functools.partial(self._gather, len(rows_of(self).mask)), rows)

    def _gather(self, count: int, rows: jax.Array) -> jax.Array:
        if rows.shape[:1] != (count,):
            raise UsageError(
                f"ctx.gather got shape {rows.shape}, but the batch has {count} rows here. "
                "Give it one leading row per example."
            )
        if (part := self._microbatch) is None:
            whole = self._view.gather(rows)
        else:
            part.given.append(jnp.asarray(rows))
            if part.wholes is None:  # Only its shape matters.
                whole = jnp.repeat(self._view.gather(rows), part.parts, 0)
            else:
                whole = part.wholes[len(part.given) - 1]
        self._gathered = (self._view.first_shard() * count, len(whole))
        return whole


def rows_of(ctx: Context) -> Rows:
    if ctx._mask is None:
        raise UsageError("after_update has no batch, so ctx.mask and ctx.gather do not apply.")
    part = ctx._microbatch
    return Rows(ctx._mask, ctx._gathered, (part.number, part.parts) if part else (0, 1))


def batch_sum(ctx: Context, rows: jax.Array) -> jax.Array:
    """The sum over the whole batch's real rows, for meshfit's own layers.

    It does not count as the user's `ctx.gather`, which would silence the warnings about their loss.
    """
    mask, gathered = rows_of(ctx).mask, ctx._gathered
    total = ctx.gather(jnp.where(jnp.expand_dims(mask, range(1, rows.ndim)), rows, 0)).sum(0)
    ctx._gathered, ctx._summed = gathered, True
    # A trace that is only looked at should not take this for a scalar made from the rows in sight.
    return jnp.ones_like(total) if ctx._view.site.is_sketch else total


def needs_whole_batch(ctx: Context) -> bool:
    return ctx._summed or ctx._gathered is not None


def gathered_blindly(ctx: Context) -> bool:
    """Whether the user's code gathered rows without asking which of them are padding."""
    return ctx._gathered is not None and not ctx._mask_read
