"""One decoder for Llama, Mistral, Qwen 2 and Qwen 3, and text generation with it."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike

from meshfit.configs.values import number, read_argument, several, whole
from meshfit.errors import UsageError
from meshfit.layers import Stack, cross_entropy
from meshfit.model.site import Site
from meshfit.pretrained import blocks
from meshfit.pretrained.architecture import Architecture, end_tokens, read_json
from meshfit.pretrained.blocks import Cache
from meshfit.strategies.arrangements import Axes
from meshfit.strategies.meshes import ROW_AXES
from meshfit.trees import Batch, PyTree, wide
from meshfit.weights.hub import Origin
from meshfit.weights.origins import GENERATION_CONFIG

# Prompts are read this many tokens at a time.
_CHUNK = 32
# The cache has this many slots, or the next power of two that is enough.
_FEWEST_SLOTS = 256
_MOST_TOKENS = 2**20


class Decoder(nnx.Module):
    """A decoder-only language model, as `from_hub` returns it."""

    def __init__(
        self, size: Architecture, origin: Origin, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        self.size, self.origin = size, origin
        # A vocabulary of an odd size is kept whole, rather than rule out tensor parallelism.
        vocab_axis = "tensor" if size.vocabulary % 16 == 0 else None
        init = nnx.with_partitioning(nnx.initializers.normal(size.init_stddev), (vocab_axis, None))
        options: dict[str, Any] = {"param_dtype": dtype, "rngs": rngs}
        with nnx.use_eager_sharding(False):
            self.embed_tokens = nnx.Embed(
                size.vocabulary, size.width, dtype=wide(dtype), embedding_init=init, **options
            )
            block = functools.partial(blocks.DecoderBlock, size, param_dtype=dtype)
            self.layers = Stack(lambda rngs: block(rngs=rngs), size.layers, rngs=rngs)
            self.norm = nnx.RMSNorm(size.width, epsilon=size.epsilon, **options)
            if not size.is_tied:
                self.lm_head = blocks.linear(
                    size, size.width, size.vocabulary, ("fsdp", vocab_axis), False, **options
                )

    def __call__(
        self,
        tokens: ArrayLike,
        positions: ArrayLike | None = None,
        segments: ArrayLike | None = None,
    ) -> Array:
        """Next-token logits, (batch, length, vocabulary). The arguments are as for `features`."""
        return self.head(self.features(tokens, positions, segments))

    def features(
        self,
        tokens: ArrayLike,
        positions: ArrayLike | None = None,
        segments: ArrayLike | None = None,
    ) -> Array:
        """The last layer's normalised hidden states, for `tokens` of shape (batch, length).

        `positions` count from 0 by default. Only tokens with equal `segments` see each other.
        """
        tokens = jnp.asarray(tokens)
        if tokens.ndim != 2 or tokens.dtype.kind not in "iu":
            raise UsageError(
                f"The decoder got tokens of {tokens.dtype}{list(tokens.shape)}. Give it integers "
                "with the axes (batch, length)."
            )
        positions = jnp.arange(tokens.shape[1]) if positions is None else jnp.asarray(positions)
        segments = None if segments is None else jnp.asarray(segments)
        return self._run(tokens, jnp.broadcast_to(positions, tokens.shape), segments, None)[0]

    def head(self, features: Array) -> Array:
        """The logits for hidden states from `features`."""
        return self.embed_tokens.attend(features) if self.size.is_tied else self.lm_head(features)

    def losses(self, batch: Batch) -> Array:
        """The loss of each of `batch["targets"]`, from its `inputs` and any `positions` and
        `segments`. It is 0 for a negative target, and in segment 0, which is padding."""
        if not (isinstance(batch, Mapping) and {"inputs", "targets"} <= batch.keys()):
            got = f"the fields {list(batch)}" if isinstance(batch, Mapping) else "no dict"
            raise UsageError(
                f"losses got {got}. Give it a batch with 'inputs' and 'targets', as "
                "meshfit.data.chat and from_tokens make."
            )
        segments = batch.get("segments")
        features = self.features(batch["inputs"], batch.get("positions"), segments)
        losses = cross_entropy(self.head, features, batch["targets"])
        return losses if segments is None else jnp.where(jnp.asarray(segments) == 0, 0, losses)

    def generate(
        self,
        prompts: Iterable[Sequence[int]],
        max_new_tokens: int,
        *,
        temperature: float = 0,
        seed: int = 0,
        stop: int | Sequence[int] | None = None,
    ) -> list[list[int]]:
        """Continues each list of tokens in `prompts`, and returns the new tokens of each.

        Each ends after `max_new_tokens`, or with its first token in `stop`: by default, the model's
        end tokens. `temperature=0` is greedy; above that, `seed` fixes the draws. On several hosts,
        all must make the same call.
        """
        if stop is None:
            file = self.origin.file(GENERATION_CONFIG)
            listed = file and end_tokens(read_json(file), self.origin.name)
            stop = [x for x in listed or self.size.end_tokens if x < self.size.vocabulary]
        vocabulary = self.embed_tokens.embedding.shape[0]
        count = read_argument("generate: max_new_tokens", max_new_tokens, whole(0, _MOST_TOKENS))
        temperature = read_argument("generate: temperature", temperature, number(zero=True))
        seed = read_argument("generate: seed", seed, whole(0, 2**32 - 1))
        stop = read_argument("generate: stop", stop, several(whole(0, vocabulary - 1)))
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(nnx.state(self))):
            raise UsageError(
                "generate cannot be traced. Call it on trainer.model, outside loss and outputs."
            )
        given = [_checked(prompt, index, vocabulary) for index, prompt in enumerate(prompts)]
        if not (given and count):
            return [[] for _ in given]
        stops = np.isin(np.arange(vocabulary), stop)
        sampling = _Sampling(stops, np.float32(temperature), np.uint32(seed))
        return _generate(self, given, count, sampling)

    def _run(
        self, tokens: Array, positions: Array, segments: Array | None, cache: Cache | None
    ) -> tuple[Array, PyTree]:
        x = self.embed_tokens(tokens)
        if self.size.pad_token is not None:  # As in PyTorch, its embedding gets no gradient here.
            x = jnp.where((tokens == self.size.pad_token)[..., None], jax.lax.stop_gradient(x), x)
        carry = blocks.Carry(x, jnp.zeros(tokens.shape[:1], jnp.int32), cache)
        carry = self.layers(carry, blocks.rotation(self.size, positions), segments)
        return self.norm(carry.hidden), carry.cache


class _Sampling(NamedTuple):
    stops: np.ndarray  # A bool for each token of the vocabulary.
    temperature: np.float32
    seed: np.uint32


class _Prompts(NamedTuple):
    tokens: np.ndarray  # With the axes (row, slot). Every prompt ends just before `start`.
    first: np.ndarray  # Each prompt's first slot.
    start: np.int32  # The first slot to generate,
    end: np.int32  # and the one after the last.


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


def _generate(model: Decoder, given: list[np.ndarray], count: int, sampling: _Sampling) -> list:
    """Generates in one compiled call, which compiles again only for another size of cache."""
    site, sharding = Site(), model.embed_tokens.embedding.get_value().sharding
    if isinstance(mesh := getattr(sharding, "mesh", None), Mesh):
        row_axes = tuple(axis for axis in ROW_AXES if axis in mesh.shape)
        site = Site(mesh=mesh, batch_axes=row_axes, axes=Axes.of(mesh.shape))
    start = -(-max(map(len, given)) // _CHUNK) * _CHUNK
    slots = max(_FEWEST_SLOTS, 1 << (start + count - 1).bit_length())
    tokens = np.zeros((len(given) + -len(given) % site.shards, slots), np.int32)
    first = np.full(len(tokens), start, np.int32)
    for row, prompt in enumerate(given):
        first[row] = start - len(prompt)
        tokens[row, first[row] : start] = prompt
    prompts = _Prompts(tokens, first, np.int32(start), np.int32(start + count))
    new = np.asarray(_complete(site, *nnx.split(model), prompts, sampling))
    return [row[row >= 0].tolist() for row in new[: len(given), start : start + count]]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _complete(
    site: Site, graph: nnx.GraphDef, state: nnx.State, prompts: _Prompts, sampling: _Sampling
) -> Array:
    """Returns the new tokens, in the slots from `prompts.start`. After a row stops they are -1."""

    def model() -> Decoder:
        return nnx.merge(graph, state, copy=True)  # Flax ties each copy to the loop it is made in.

    def advance(tokens: Array, cache: Cache) -> tuple[Array, Cache]:
        """Runs new `tokens` through the model. Gives the last one's features, and the new cache."""
        positions = cache.slot + jnp.arange(tokens.shape[1]) - cache.first[:, None]
        features, cache = model()._run(tokens, jnp.maximum(positions, 0), None, cache)
        return features[:, -1], cache._replace(slot=cache.slot + tokens.shape[1])

    def prefill(index: Array, carry: PyTree) -> PyTree:
        chunk = jax.lax.dynamic_slice_in_dim(prompts.tokens, index * _CHUNK, _CHUNK, 1)
        _, cache = carry
        return advance(chunk, cache)

    def decode(carry: PyTree) -> PyTree:
        tokens, is_done, features, cache = carry
        token = _sample(model().head(features), cache.slot - prompts.start, sampling)
        tokens = tokens.at[:, cache.slot].set(jnp.where(is_done, -1, token))
        return tokens, is_done | sampling.stops[token], *advance(token[:, None], cache)

    def is_unfinished(carry: PyTree) -> Array:
        _, is_done, _, cache = carry
        return (cache.slot < prompts.end) & ~is_done.all()

    size, dtype, (rows, slots) = model().size, model().embed_tokens.dtype, prompts.tokens.shape
    empty = jnp.zeros((size.layers, rows, size.key_heads, slots, size.head_dim), dtype)
    if site.mesh:
        heads = site.axes.tensor.if_it_divides(size.key_heads)
        empty = site.constrain(empty, None, site.batch_axes, heads.name)
    cache = Cache(empty, empty, jnp.asarray(prompts.first), jnp.int32(0))
    start = jnp.zeros((rows, size.width), dtype), cache
    features, cache = jax.lax.fori_loop(0, prompts.start // _CHUNK, prefill, start)
    carry = jnp.full((rows, slots), -1), prompts.first == prompts.start, features, cache
    tokens, *_ = jax.lax.while_loop(is_unfinished, decode, carry)
    return site.constrain(tokens) if site.mesh else tokens


def _sample(logits: Array, step: Array, sampling: _Sampling) -> Array:
    """Picks each row's next token. A draw depends only on the seed, the row and the step."""

    def draw(row: Array, logits: Array) -> Array:
        key = functools.reduce(jax.random.fold_in, (row, step), jax.random.key(sampling.seed))
        return jax.random.categorical(key, (logits - logits.max()) / sampling.temperature)

    return jax.lax.cond(
        sampling.temperature > 0,
        lambda: jax.vmap(draw)(jnp.arange(len(logits)), logits),
        lambda: logits.argmax(-1),
    )
