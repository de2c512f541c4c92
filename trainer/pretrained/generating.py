"""Text generation with a key-value cache, in one compiled call."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh

from meshfit.errors import UsageError
from meshfit.model.interception import intercepted
from meshfit.model.policy import Policy
from meshfit.model.site import Site
from meshfit.pretrained.blocks import Cache
from meshfit.strategies.arrangements import Axes
from meshfit.strategies.meshes import ROW_AXES
from meshfit.trees import PyTree, wide

# The cache has this many slots, or the next power of two that is enough.
_FEWEST_SLOTS = 256
# A prompt is read a quarter of the cache at a time, unless a device's scores would be more than so
# many, and then in no smaller pieces than so.
_MOST_SCORES, _SMALLEST_PIECE = 2**28, 32


class Sampling(NamedTuple):
    stops: np.ndarray  # A bool for each token of the vocabulary.
    temperature: np.float32
    seed: np.uint32
    top_k: np.int32 | None
    top_p: np.float32 | None


class _Prompts(NamedTuple):
    tokens: np.ndarray  # With the axes (row, slot). Every prompt ends just before `start`.
    first: np.ndarray  # Each prompt's first slot.
    start: np.int32  # The first slot to generate,
    end: np.int32  # and the one after the last.


def checked(prompt: Sequence[int], index: int, vocabulary: int) -> np.ndarray:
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


def generate(
    model: Any, given: list[np.ndarray], count: int, sampling: Sampling
) -> list[list[int]]:
    """The new tokens from a `Decoder`. It compiles again only for another size of cache."""
    site, sharding = Site(), model.embed_tokens.embedding.get_value().sharding
    if isinstance(mesh := getattr(sharding, "mesh", None), Mesh):
        row_axes = tuple(axis for axis in ROW_AXES if axis in mesh.shape)
        site = Site(mesh=mesh, batch_axes=row_axes, axes=Axes.of(mesh.shape))
    rows, longest, slots = (
        len(given) + -len(given) % site.shards,
        max(map(len, given)),
        _FEWEST_SLOTS,
    )

    def piece_for(slots: int) -> int:
        scores = rows // site.shards * model.size.heads * slots
        return max(min(slots // 4, _MOST_SCORES // scores), _SMALLEST_PIECE)

    while (start := max(longest, piece_for(slots))) + count > slots:
        slots *= 2
    tokens = np.zeros((rows, slots), np.int32)
    first = np.full(len(tokens), start, np.int32)
    for row, prompt in enumerate(given):
        first[row] = start - len(prompt)
        tokens[row, first[row] : start] = prompt
    prompts = _Prompts(tokens, first, np.int32(start), np.int32(start + count))
    new = np.asarray(_complete(site, piece_for(slots), *nnx.split(model), prompts, sampling))
    return [row[row >= 0].tolist() for row in new[: len(given), start : start + count]]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _complete(
    site: Site,
    piece: int,
    graph: nnx.GraphDef,
    state: nnx.State,
    prompts: _Prompts,
    sampling: Sampling,
) -> Array:
    """Returns the new tokens, in the slots from `prompts.start`. After a row stops they are -1."""

    def model() -> Any:
        return nnx.merge(graph, state, copy=True)  # Flax ties each copy to the loop it is made in.

    def call(method: str, *arguments: Any) -> Any:
        """A method of the model, whose layers compute as they do inside a trainer's loss."""
        copy, policy = model(), Policy(half, depth=1)
        with intercepted(copy, policy), policy.applied():
            return getattr(copy, method)(*arguments)

    def narrowed(path: tuple[Any, ...], x: Any) -> Any:
        is_kernel = path[-1] in ("kernel", "gate", "up", "down")
        return x.replace(x[...].astype(half)) if is_kernel and type(x) is nnx.Param else x

    if (half := model().half) is not None:  # Once, and not for each token.
        state = nnx.map_state(narrowed, state)

    def advance(tokens: Array, cache: Cache) -> tuple[Array, Cache]:
        """Runs new `tokens` through the model. Gives the last one's features, and the new cache."""
        positions = cache.slot + jnp.arange(tokens.shape[1]) - cache.first[:, None]
        features, cache = call("run", tokens, jnp.maximum(positions, 0), None, cache)
        return features[:, -1], cache._replace(slot=cache.slot + tokens.shape[1])

    def prefill(index: Array, carry: PyTree) -> PyTree:
        # The last piece may overlap the one before, whose keys and values it writes again.
        slot = jnp.minimum(index * piece, prompts.start - piece)
        tokens = jax.lax.dynamic_slice_in_dim(prompts.tokens, slot, piece, 1)
        return advance(tokens, carry[1]._replace(slot=slot))

    def decode(carry: PyTree) -> PyTree:
        tokens, is_done, features, cache = carry
        token = _sample(call("head", features), cache.slot - prompts.start, sampling)
        tokens = tokens.at[:, cache.slot].set(jnp.where(is_done, -1, token))
        return tokens, is_done | sampling.stops[token], *advance(token[:, None], cache)

    def is_unfinished(carry: PyTree) -> Array:
        _, is_done, _, cache = carry
        return (cache.slot < prompts.end) & ~is_done.all()

    size, dtype, (rows, slots) = model().size, model().embed_tokens.dtype, prompts.tokens.shape
    empty = jnp.zeros((size.layers, rows, size.key_heads, slots, size.head_dim), half or dtype)
    if site.mesh:
        heads = site.axes.tensor.if_it_divides(size.key_heads)
        empty = site.constrain(empty, None, site.batch_axes, heads.name)
    cache = Cache(empty, empty, jnp.asarray(prompts.first), jnp.int32(0))
    start = jnp.zeros((rows, size.width), dtype), cache
    features, cache = jax.lax.fori_loop(0, -(-prompts.start // piece), prefill, start)
    carry = jnp.full((rows, slots), -1), prompts.first == prompts.start, features, cache
    tokens, *_ = jax.lax.while_loop(is_unfinished, decode, carry)
    return site.constrain(tokens) if site.mesh else tokens


def _sample(logits: Array, step: Array, sampling: Sampling) -> Array:
    """Picks each row's next token. A draw depends only on the seed, the row and the step."""
    logits = logits.astype(wide(logits.dtype))

    def draw(row: Array, logits: Array) -> Array:
        key = functools.reduce(jax.random.fold_in, (row, step), jax.random.key(sampling.seed))
        scaled = (logits - logits.max()) / sampling.temperature
        return jax.random.categorical(key, narrowed_down(scaled, sampling.top_k, sampling.top_p))

    return jax.lax.cond(
        sampling.temperature > 0,
        lambda: jax.vmap(draw)(jnp.arange(len(logits)), logits),
        lambda: logits.argmax(-1),
    )


def narrowed_down(logits: Array, top_k: np.int32 | None, top_p: np.float32 | None) -> Array:
    """One row's logits, with -inf for all but the `top_k` likeliest tokens, and then for all but
    the fewest of those that have `top_p` of their probability. Equal tokens stay together."""
    if top_k is None and top_p is None:
        return logits
    rising, least = jnp.sort(logits), logits.min()
    if top_k is not None:
        least = rising[-top_k]
        rising = jnp.where(rising < least, -jnp.inf, rising)
    if top_p is not None:
        dropped = (jnp.cumsum(jax.nn.softmax(rising))[:-1] <= 1 - top_p).sum()
        least = jnp.maximum(least, rising[dropped])
    return jnp.where(logits < least, -jnp.inf, logits)
