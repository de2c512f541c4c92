"""Text generation as one compiled call, which recompiles only for another size of cache."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from meshfit.configs import values
from meshfit.configs.values import read_argument
from meshfit.errors import UsageError
from meshfit.pretrained.blocks import Cache
from meshfit.strategies.arrangements import Axes
from meshfit.strategies.meshes import ROW_AXES
from meshfit.trees import PyTree

# Prompts are read this many tokens at a time.
_CHUNK = 32
# The cache has this many slots, or the next power of two that is enough.
_FEWEST_SLOTS = 256
MOST_TOKENS = 2**20
# `advance(model, tokens, cache)` gives the last token's features, and the new cache.
Advance = Callable[[Any, jax.Array, Cache], tuple[jax.Array, Cache]]


class _Request(NamedTuple):
    tokens: np.ndarray  # With the axes (row, slot). Every prompt ends just before `start`.
    first: np.ndarray  # Each prompt's first slot.
    start: np.int32  # The first slot to generate,
    end: np.int32  # and the one after the last.
    stops: np.ndarray  # A bool for each token of the vocabulary.
    temperature: np.float32
    seed: np.uint32


def generate(
    model: Any,
    advance: Advance,
    prompts: Iterable[Sequence[int]],
    count: int,
    temperature: float,
    seed: int,
    stop: int | Sequence[int],
) -> list[list[int]]:
    """Implements `Decoder.generate` for the decoder `model`."""
    vocabulary = model.embed_tokens.embedding.shape[0]
    count = read_argument("generate: max_new_tokens", count, values.whole(0, MOST_TOKENS))
    temperature = read_argument("generate: temperature", temperature, values.number(zero=True))
    seed = read_argument("generate: seed", seed, values.whole(0, 2**32 - 1))
    stop = read_argument("generate: stop", stop, values.several(values.whole(0, vocabulary - 1)))
    graph, state = nnx.split(model)
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(state)):
        raise UsageError(
            "generate cannot be traced. Call it on trainer.model, outside loss and outputs."
        )
    given = [_checked(prompt, index, vocabulary) for index, prompt in enumerate(prompts)]
    if not (given and count):
        return [[] for _ in given]

    sharding = model.embed_tokens.embedding.get_value().sharding
    mesh = sharding.mesh if isinstance(sharding, NamedSharding) else None
    shards = math.prod(mesh.shape.get(axis, 1) for axis in ROW_AXES) if mesh else 1
    start = -(-max(map(len, given)) // _CHUNK) * _CHUNK
    slots = max(_FEWEST_SLOTS, 1 << (start + count - 1).bit_length())
    tokens = np.zeros((-(-len(given) // shards) * shards, slots), np.int32)
    first = np.full(len(tokens), start, np.int32)
    for row, prompt in enumerate(given):
        first[row] = start - len(prompt)
        tokens[row, first[row] : start] = prompt
    ends = np.int32(start), np.int32(start + count)
    stops = np.isin(np.arange(vocabulary), stop)
    request = _Request(tokens, first, *ends, stops, np.float32(temperature), np.uint32(seed))
    new = np.asarray(_complete(graph, advance, mesh, state, request))[:, start : start + count]
    return [row[row >= 0].tolist() for row in new[: len(given)]]


def _checked(prompt: Sequence[int], index: int, vocabulary: int) -> np.ndarray:
    tokens = np.asarray(prompt)
    if tokens.ndim != 1 or not tokens.size or tokens.dtype.kind not in "iu":
        raise UsageError(
            f"generate: prompt {index} is {prompt!r:.60}. Give a list of prompts, each a list of "
            "at least one token, as in generate([tokenizer.encode(text)], 20)."
        )
    if len(outside := tokens[(tokens < 0) | (tokens >= vocabulary)]):
        raise UsageError(
            f"generate: prompt {index} has the token {outside[0]}, but the vocabulary has "
            f"{vocabulary}. Use the model's own tokenizer."
        )
    return tokens


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _complete(
    graph: nnx.GraphDef, advance: Advance, mesh: Mesh | None, state: nnx.State, request: _Request
) -> jax.Array:
    """Returns the new tokens, in the slots from `request.start`. After a row stops they are -1."""
    size, (rows, slots) = nnx.merge(graph, state).size, request.tokens.shape

    def model() -> Any:
        return nnx.merge(graph, state, copy=True)  # Flax ties each copy to the loop it is made in.

    def prefill(index: jax.Array, carry: PyTree) -> PyTree:
        chunk = jax.lax.dynamic_slice_in_dim(request.tokens, index * _CHUNK, _CHUNK, 1)
        return advance(model(), chunk, carry[1])

    def decode(carry: PyTree) -> PyTree:
        tokens, is_done, features, cache = carry
        token = _sample(model().head(features), cache.slot - request.start, request)
        tokens = tokens.at[:, cache.slot].set(jnp.where(is_done, -1, token))
        return tokens, is_done | request.stops[token], *advance(model(), token[:, None], cache)

    def is_unfinished(carry: PyTree) -> jax.Array:
        _, is_done, _, cache = carry
        return (cache.slot < request.end) & ~is_done.all()

    dtype = model().embed_tokens.dtype
    empty = jnp.zeros((size.layers, rows, size.key_heads, slots, size.head_dim), dtype)
    if mesh:
        heads = Axes.of(mesh.shape).tensor.if_it_divides(size.key_heads)
        row_axes = tuple(axis for axis in ROW_AXES if axis in mesh.shape)
        empty = _constrain(empty, mesh, None, row_axes, heads.name)
    cache = Cache(empty, empty, jnp.asarray(request.first), jnp.int32(0))
    start = jnp.zeros((rows, size.width), dtype), cache
    features, cache = jax.lax.fori_loop(0, request.start // _CHUNK, prefill, start)
    carry = jnp.full((rows, slots), -1), request.first == request.start, features, cache
    tokens, *_ = jax.lax.while_loop(is_unfinished, decode, carry)
    return _constrain(tokens, mesh) if mesh else tokens


def _constrain(array: jax.Array, mesh: Mesh, *axes: str | tuple[str, ...] | None) -> jax.Array:
    return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, PartitionSpec(*axes)))


def _sample(logits: jax.Array, step: jax.Array, request: _Request) -> jax.Array:
    """Picks each row's next token. A draw depends only on the seed, the row and the step."""

    def draw(row: jax.Array, logits: jax.Array) -> jax.Array:
        key = functools.reduce(jax.random.fold_in, (row, step), jax.random.key(request.seed))
        return jax.random.categorical(key, (logits - logits.max()) / request.temperature)

    return jax.lax.cond(
        request.temperature > 0,
        lambda: jax.vmap(draw)(jnp.arange(len(logits)), logits),
        lambda: logits.argmax(-1),
    )
