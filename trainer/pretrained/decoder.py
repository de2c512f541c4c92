"""One decoder for Llama, Mistral, Qwen 2 and Qwen 3."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from meshfit.errors import UsageError
from meshfit.layers import Stack, cross_entropy
from meshfit.pretrained import blocks, generating
from meshfit.pretrained.architecture import Architecture, end_tokens, read_json
from meshfit.pretrained.blocks import Cache
from meshfit.trees import Batch, wide
from meshfit.weights.hub import Origin

GENERATION_CONFIG = "generation_config.json"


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
            self.layers = Stack(
                lambda rngs: blocks.DecoderBlock(size, param_dtype=dtype, rngs=rngs),
                size.layers,
                rngs=rngs,
            )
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
        return generating.generate(self, _advance, prompts, max_new_tokens, temperature, seed, stop)

    def _run(
        self, tokens: Array, positions: Array, segments: Array | None, cache: Cache | None
    ) -> tuple[Array, Any]:
        x = self.embed_tokens(tokens)
        if self.size.pad_token is not None:  # As in PyTorch, its embedding gets no gradient here.
            x = jnp.where((tokens == self.size.pad_token)[..., None], jax.lax.stop_gradient(x), x)
        carry = blocks.Carry(x, jnp.zeros(tokens.shape[:1], jnp.int32), cache)
        carry = self.layers(carry, blocks.rotation(self.size, positions), segments)
        return self.norm(carry.hidden), carry.cache


def _advance(model: Decoder, tokens: Array, cache: Cache) -> tuple[Array, Cache]:
    """Runs new `tokens` through the model. Returns the last one's features, and the new cache."""
    positions = cache.slot + jnp.arange(tokens.shape[1]) - cache.first[:, None]
    features, cache = model._run(tokens, jnp.maximum(positions, 0), None, cache)
    return features[:, -1], cache._replace(slot=cache.slot + tokens.shape[1])
