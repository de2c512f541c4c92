"""Sends one device's tokens through its experts, with fixed shapes and without dropping any.

choice    one of a token's `top_k` experts
queue     the choices, sorted by expert
capacity  how many of each expert's queue go through one batched matmul
block     a run of one expert's queue beyond that; a loop takes as many blocks as there are

`jax.lax.ragged_dot` would do, but for a CPU or a GPU XLA expands it to every expert on every token.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import sequential_vmap

from meshfit.trees import PyTree, wide

Weights = Sequence[Array]  # The gate, up and down matrices, with a leading axis of experts.
# The capacity over an even share. A balanced router then seldom needs the loop.
_HEADROOM = 1.125
_BLOCKS_IN_CAPACITY = 4


class _Inputs(NamedTuple):
    """What the result is differentiated by."""

    weights: Weights
    x: Array  # With the axes (token, width).
    gates: Array  # With the axes (token, choice).


class _Queue(NamedTuple):
    order: Array
    starts: Array  # Of each expert's choices in `order`,
    sizes: Array  # and how many it has.

    def read(self, expert: Array, places: Array, gates: Array) -> tuple[Array, Array]:
        """The token and the choice at these places. Past a queue's end, the token is too."""
        found = self.order.at[self.starts[expert] + places].get(mode="clip")
        return divmod(jnp.where(places < self.sizes[expert], found, gates.size), gates.shape[1])


def gated_mlp(weights: Weights, x: Array) -> Array:
    gate, up, down = weights
    return (jax.nn.silu(x @ gate) * (x @ up)) @ down


def mix(weights: Weights, x: Array, gates: Array, chosen: Array, count: int) -> Array:
    """For each token, the sum over its choices of `gate * expert(token)`, in at least float32.

    `weights` are those of some of the `count` experts. `chosen` has the axes (token, choice), and
    counts from the first of those; a choice of any other adds nothing.
    """
    own, inputs = len(weights[0]), _Inputs(weights, x, gates)
    experts = jnp.where((chosen >= 0) & (chosen < own), chosen, own).ravel()
    sizes = (experts[:, None] == jnp.arange(own)).sum(0, dtype=jnp.int32)
    queue = _Queue(jnp.argsort(experts).astype(jnp.int32), jnp.cumsum(sizes) - sizes, sizes)
    capacity = min(len(x), _round_up(_HEADROOM * chosen.size / count))
    if capacity < len(x):
        out, inputs = _overflow(inputs, queue, capacity)
    else:
        out = jnp.zeros(x.shape, wide(x.dtype))
    tokens, choices = queue.read(jnp.arange(own)[:, None], jnp.arange(capacity), gates)
    return out.at[tokens].add(_apply(_take(inputs, tokens, choices)), mode="drop")


def _round_up(rows: float) -> int:
    return 8 * math.ceil(rows / 8)


def _take(inputs: _Inputs, tokens: Array, choices: Array) -> _Inputs:
    x = inputs.x.at[tokens].get(mode="fill", fill_value=0)
    gates = inputs.gates.at[tokens, choices].get(mode="fill", fill_value=0)
    return _Inputs(inputs.weights, x, gates)


def _apply(inputs: _Inputs) -> Array:
    weights, x, gates = inputs
    return gated_mlp(weights, x).astype(wide(x.dtype)) * gates[..., None].astype(wide(x.dtype))


def _over_blocks(body: Callable[..., PyTree], capacity: int) -> Callable[..., PyTree]:
    """A loop that does `carry = body(carry, block, expert, tokens, choices, *more)`."""
    size = _round_up(capacity / _BLOCKS_IN_CAPACITY)

    def loop(carry: PyTree, inputs: _Inputs, queue: _Queue, *more: Array) -> PyTree:
        counts = -(-jnp.maximum(queue.sizes - capacity, 0) // size)
        ends = jnp.cumsum(counts)

        def turn(index: Array, carry: PyTree) -> PyTree:
            expert = (ends <= index).sum()
            first = capacity + (index - ends[expert] + counts[expert]) * size
            where = queue.read(expert, first + jnp.arange(size), inputs.gates)
            own = inputs._replace(weights=jax.tree.map(lambda w: w[expert], inputs.weights))
            return body(carry, _take(own, *where), expert, *where, *more)

        return jax.lax.fori_loop(0, ends[-1], turn, carry)

    # Under a pipeline's vmap, a batched loop would copy all that it carries at each turn.
    return sequential_vmap(loop)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _overflow(inputs: _Inputs, queue: _Queue, capacity: int) -> tuple[Array, _Inputs]:
    """The experts' results for the choices beyond `capacity`, and `inputs` again.

    The batched matmul reads that copy. So its cotangents arrive here, to be added to in place.
    """

    def add(out: Array, block: _Inputs, expert: Array, tokens: Array, choices: Array) -> Array:
        return out.at[tokens].add(_apply(block), mode="drop")

    zeros = jnp.zeros(inputs.x.shape, wide(inputs.x.dtype))
    return _over_blocks(add, capacity)(zeros, inputs, queue), inputs


def _forward(inputs: _Inputs, queue: _Queue, capacity: int) -> PyTree:
    return _overflow(inputs, queue, capacity), (inputs, queue)


def _backward(capacity: int, residuals: PyTree, cotangents: tuple[Array, _Inputs]) -> PyTree:
    def add(
        sums: _Inputs, block: _Inputs, expert: Array, tokens: Array, choices: Array, d_out: Array
    ) -> _Inputs:
        d_block = d_out.at[tokens].get(mode="fill", fill_value=0)
        (grads,) = jax.vjp(_apply, block)[1](d_block)
        return _Inputs(
            jax.tree.map(lambda total, d: total.at[expert].add(d), sums.weights, grads.weights),
            sums.x.at[tokens].add(grads.x, mode="drop"),
            sums.gates.at[tokens, choices].add(grads.gates, mode="drop"),
        )

    d_out, d_inputs = cotangents
    return _over_blocks(add, capacity)(d_inputs, *residuals, d_out), None


_overflow.defvjp(_forward, _backward)
