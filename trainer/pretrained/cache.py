"""The keys and values that generation has seen so far."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Cache(NamedTuple):
    """Prompts are padded on the left, so that all rows write to the same slot."""

    keys: jax.Array  # With the axes (layer, row, key head, slot, depth).
    values: jax.Array
    first: jax.Array  # Each row's first slot that is not padding.
    slot: jax.Array  # Where the next token goes.

    def attend(
        self, q: Any, k: Any, v: Any, windows: Sequence[int | None], layer: jax.Array
    ) -> tuple[jax.Array, "Cache"]:
        """Takes in the keys and values of some new tokens, and attends from their queries."""
        keys, values = (
            jax.lax.dynamic_update_slice(
                held, new.swapaxes(1, 2)[None].astype(held.dtype), (layer, 0, 0, self.slot, 0)
            )
            for held, new in ((self.keys, k), (self.values, v))
        )
        (rows, count, _, depth), slots = q.shape, jnp.arange(keys.shape[3])
        window = jnp.array([min(w or len(slots), len(slots)) for w in windows])[layer]
        behind = self.slot + jnp.arange(count)[:, None] - slots
        seen = (behind >= 0) & (behind < window) & (slots >= self.first[:, None, None])
        grouped = q.reshape(rows, count, k.shape[2], -1, depth)
        scores = jnp.einsum("rqhgd,rhkd->rhgqk", grouped, keys[layer]) * depth**-0.5
        # Finite, since a padding query sees nothing.
        weights = jax.nn.softmax(jnp.where(seen[:, None, None], scores, -1e30))
        mixed = jnp.einsum("rhgqk,rhkd->rqhgd", weights, values[layer])
        return mixed.reshape(q.shape), self._replace(keys=keys, values=values)
