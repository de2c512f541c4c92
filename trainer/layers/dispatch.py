"""Sends one device's tokens through its experts, with fixed shapes and without dropping any.

choice    one of a token's `top_k` experts
queue     the choices, sorted by expert
capacity  how many of each expert's queue go through one batched matmul
block     a run of one expert's queue beyond that; a loop takes as many blocks as there are

`jax.lax.ragged_dot` would do, but for a CPU or a GPU XLA expands it to every expert on every token.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap

from meshfit import trees

# The capacity over an even share. A balanced router then seldom needs the loop.
_HEADROOM = 1.125
_BLOCKS_IN_CAPACITY = 4


def gated(weights: Any, x: jax.Array) -> jax.Array:
    gate, up, down = weights
    return (jax.nn.silu(x @ gate) * (x @ up)) @ down


def mix(weights: Any, x: jax.Array, gates: jax.Array, chosen: jax.Array, count: int) -> jax.Array:
    """For each token, the sum over its choices of `gate * expert(token)`, in at least float32.

    `weights` are those of some of the `count` experts. `chosen` has the axes (token, choice), and
    counts from the first of those; a choice of any other adds nothing.
    """
    own = len(weights[0])
    experts = jnp.where((chosen >= 0) & (chosen < own), chosen, own).ravel()
    sizes = (experts[:, None] == jnp.arange(own)).sum(0, dtype=jnp.int32)
    queue = _Queue(jnp.argsort(experts).astype(jnp.int32), jnp.cumsum(sizes) - sizes, sizes)
    capacity = min(len(x), _round_up(_HEADROOM * chosen.size / count))
    if capacity < len(x):
        out, (weights, x, gates) = _overflow((weights, x, gates), queue, capacity)
    else:
        out = jnp.zeros(x.shape, trees.wide(x.dtype))
    tokens, choices = queue.read(jnp.arange(own)[:, None], jnp.arange(capacity), gates)
    served = _serve(weights, *_take(x, gates, tokens, choices))
    return out.at[tokens].add(served, mode="drop")


def _round_up(rows: float) -> int:
    return 8 * math.ceil(rows / 8)


class _Queue(NamedTuple):
    order: jax.Array
    starts: jax.Array
    sizes: jax.Array

    def read(self, expert: Any, places: jax.Array, gates: jax.Array) -> tuple[Any, Any]:
        """The token and the choice at these places. Past a queue's end, the token is too."""
        found = self.order.at[self.starts[expert] + places].get(mode="clip")
        return divmod(jnp.where(places < self.sizes[expert], found, gates.size), gates.shape[1])


def _take(x: jax.Array, gates: jax.Array, tokens: jax.Array, choices: jax.Array) -> Any:
    return (
        x.at[tokens].get(mode="fill", fill_value=0),
        gates.at[tokens, choices].get(mode="fill", fill_value=0),
    )


def _serve(weights: Any, x: jax.Array, gates: jax.Array) -> jax.Array:
    wide = trees.wide(x.dtype)
    return gated(weights, x).astype(wide) * gates[..., None].astype(wide)


def _over_blocks(
    body: Any, capacity: int, start: Any, inputs: Any, queue: _Queue, more: Any
) -> Any:
    size = _round_up(capacity / _BLOCKS_IN_CAPACITY)

    # Under a pipeline's vmap, a batched loop would copy all that it carries at each turn.
    @sequential_vmap
    def loop(start: Any, inputs: Any, queue: _Queue, more: Any) -> Any:
        weights, x, gates = inputs
        counts = -(-jnp.maximum(queue.sizes - capacity, 0) // size)
        ends = jnp.cumsum(counts)

        def block(index: jax.Array, carry: Any) -> Any:
            expert = (ends <= index).sum()
            first = capacity + (index - ends[expert] + counts[expert]) * size
            where = queue.read(expert, first + jnp.arange(size), gates)
            operands = jax.tree.map(lambda w: w[expert], weights), *_take(x, gates, *where)
            return body(carry, operands, expert, where, more)

        return jax.lax.fori_loop(0, ends[-1], block, start)

    return loop(start, inputs, queue, more)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _overflow(inputs: Any, queue: _Queue, capacity: int) -> Any:
    """Serves the blocks. It hands `inputs` on, so that their gradients from the batched matmul
    come back through it, and the blocks' can be added in place."""

    def add(out: jax.Array, operands: Any, expert: Any, where: Any, _: None) -> jax.Array:
        return out.at[where[0]].add(_serve(*operands), mode="drop")

    zeros = jnp.zeros(inputs[1].shape, trees.wide(inputs[1].dtype))
    return _over_blocks(add, capacity, zeros, inputs, queue, None), inputs


def _forward(inputs: Any, queue: _Queue, capacity: int) -> Any:
    return _overflow(inputs, queue, capacity), (inputs, queue)


def _backward(capacity: int, kept: Any, pulls: Any) -> Any:
    def add(sums: Any, operands: Any, expert: Any, where: Any, d_out: jax.Array) -> Any:
        pull = d_out.at[where[0]].get(mode="fill", fill_value=0)
        d_weights, d_x, d_gates = jax.vjp(_serve, *operands)[1](pull)
        return (
            jax.tree.map(lambda total, d: total.at[expert].add(d), sums[0], d_weights),
            sums[1].at[where[0]].add(d_x, mode="drop"),
            sums[2].at[where].add(d_gates, mode="drop"),
        )

    inputs, queue = kept
    return _over_blocks(add, capacity, pulls[1], inputs, queue, pulls[0]), None


_overflow.defvjp(_forward, _backward)
