"""The decoder-only language model that the families share."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from meshfit.configs.values import number, optional, read_argument, several, whole
from meshfit.errors import UsageError
from meshfit.layers import Stack, cross_entropy
from meshfit.pretrained import blocks, generating, parts
from meshfit.pretrained.architecture import Published
from meshfit.pretrained.blocks import Cache
from meshfit.pretrained.decoder_sizes import DecoderSizes
from meshfit.pretrained.fields import Fields, read_json
from meshfit.trees import Batch, PyTree
from meshfit.weights.hub import Origin
from meshfit.weights.origins import GENERATION_CONFIG

_MOST_TOKENS = 2**20


class Decoder(Published):
    """A decoder-only language model, as `from_hub` returns it."""

    size: DecoderSizes
    # A trainer sets these for `generate`: its 16-bit precision, and the tokens that end a turn.
    half: np.dtype | None = None
    turn_ends: tuple[int, ...] = ()

    def __init__(self, size: DecoderSizes, origin: Origin, **options: Any) -> None:
        self.size, self.origin = size, origin
        axis = parts.tensor_axis(size.vocabulary)
        self.embed_tokens = parts.embedding(size, size.vocabulary, size.width, axis, **options)
        block = functools.partial(blocks.DecoderBlock, size, param_dtype=options["param_dtype"])
        self.layers = Stack(lambda rngs: block(rngs=rngs), size.layers, rngs=options["rngs"])
        self.norm = blocks.Norm(size, size.width, **options)
        head: Any = functools.partial(parts.linear, size, size.width, biased=False, **options)
        if size.labels:
            self.score = head(size.labels, parts.WHOLE)
        elif not size.is_tied:
            self.lm_head = head(size.vocabulary, ("fsdp", axis))

    def __call__(
        self,
        tokens: ArrayLike,
        positions: ArrayLike | None = None,
        segments: ArrayLike | None = None,
    ) -> Array:
        """Next-token logits, (batch, length, vocabulary). The arguments are as for `features`.

        With `labels`, the logits (batch, labels) at each row's last token that is not padding:
        neither the config's `pad_token_id`, nor in segment 0.
        """
        features = self.features(tokens, positions, segments)
        if not self.size.labels:
            return self.head(features)
        is_real = jnp.ones(features.shape[:2], bool)
        if segments is not None:
            is_real &= jnp.asarray(segments) != 0
        if self.size.pad_token is not None:
            is_real &= jnp.asarray(tokens) != self.size.pad_token
        places = jnp.arange(features.shape[1])
        is_last = places == (places * is_real).max(1, keepdims=True)
        return self.score(jnp.where(is_last[..., None], features, 0).sum(1))

    def features(
        self,
        tokens: ArrayLike,
        positions: ArrayLike | None = None,
        segments: ArrayLike | None = None,
    ) -> Array:
        """The last layer's normalised hidden states, for `tokens` of shape (batch, length).

        `positions` count from 0 by default. Only tokens with equal `segments` see each other.
        """
        tokens = parts.as_tokens(tokens)
        positions = jnp.arange(tokens.shape[1]) if positions is None else jnp.asarray(positions)
        segments = None if segments is None else jnp.asarray(segments)
        return self.run(tokens, jnp.broadcast_to(positions, tokens.shape), segments, None)[0]

    def head(self, features: Array) -> Array:
        """The logits for hidden states from `features`."""
        self._require_language_head()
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
        drop = getattr(getattr(self, "lm_head", None), "lora_dropout", None)
        if drop and parts.is_on(drop):  # A head that draws cannot be run a chunk at a time.
            losses = cross_entropy(lambda logits: logits, self.head(features), batch["targets"])
        else:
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
        top_k: int | None = None,
        top_p: float | None = None,
    ) -> list[list[int]]:
        """Continues each list of tokens in `prompts`, and returns the new tokens of each.

        Each ends after `max_new_tokens`, or with its first token in `stop`: by default, the model's
        end tokens. `temperature=0` is greedy. Above that, `seed` fixes the draws, and `top_k` and
        `top_p` narrow them as in `transformers`. On several hosts, all must make the same call.
        """
        self._require_language_head()
        if stop is None:
            stop = [
                x
                for x in stop_tokens(self.size, self.origin, self.turn_ends)
                if x < self.size.vocabulary
            ]
        vocabulary = self.embed_tokens.embedding.shape[0]
        count = read_argument("generate: max_new_tokens", max_new_tokens, whole(0, _MOST_TOKENS))
        temperature = read_argument("generate: temperature", temperature, number(zero=True))
        seed = read_argument("generate: seed", seed, whole(0, 2**32 - 1))
        stop = read_argument("generate: stop", stop, several(whole(0, vocabulary - 1)))
        top_k = read_argument("generate: top_k", top_k, optional(whole(0)))
        top_p = read_argument("generate: top_p", top_p, optional(number(zero=True)))
        if top_p is not None and top_p > 1:
            raise UsageError(f"generate: top_p={top_p} must be a share from 0 to 1, or None.")
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(nnx.state(self))):
            raise UsageError(
                "generate cannot be traced. Call it on trainer.model, outside loss and outputs."
            )
        given = [
            generating.checked(prompt, index, vocabulary) for index, prompt in enumerate(prompts)
        ]
        if not (given and count):
            return [[] for _ in given]
        stops = np.isin(np.arange(vocabulary), stop)
        sampling = generating.Sampling(
            stops,
            np.float32(temperature),
            np.uint32(seed),
            np.int32(min(top_k, vocabulary)) if top_k else None,
            None if top_p in (None, 1) else np.float32(top_p),
        )
        return generating.generate(self, given, count, sampling)

    def run(
        self, tokens: Array, positions: Array, segments: Array | None, cache: Cache | None
    ) -> tuple[Array, PyTree]:
        """The features, and the key-value `cache` with these tokens in it."""
        size = self.size
        x = parts.look_up(self.embed_tokens, tokens, size.pad_token) * size.embedding_scale
        carry = blocks.Carry(x, jnp.zeros(tokens.shape[:1], jnp.int32), cache)
        ropes = [rope.at(positions) for rope in (size.rope, size.window_rope) if rope]
        carry = self.layers(carry, ropes, segments)
        return self.norm(carry.hidden), carry.cache

    def _require_language_head(self) -> None:
        if self.size.labels:
            raise UsageError(
                f"With labels={self.size.labels}, the decoder classifies and predicts no tokens. "
                "Call model(tokens), or leave labels out of from_hub."
            )


def end_tokens(fields: Fields) -> tuple[int, ...]:
    return fields.read("eos_token_id", several(whole(0)), ())


def stop_tokens(size: DecoderSizes, origin: Origin, turn_ends: Sequence[int]) -> list[int]:
    """The tokens that end a text: the published ones, and those that a run's data ends with."""
    file = origin.file(GENERATION_CONFIG)
    listed = file and end_tokens(Fields(read_json(file), origin.name))
    return list(dict.fromkeys((*(listed or size.end_tokens), *turn_ends)))
