"""The text encoder that BERT and RoBERTa share."""

import dataclasses
import functools
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from meshfit.configs import values
from meshfit.errors import UsageError
from meshfit.pretrained import encoder, parts
from meshfit.pretrained.architecture import Published
from meshfit.pretrained.fields import COUNT, OFF, Fields
from meshfit.weights.hub import Origin

BODY = {
    "tokens": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "types": "embeddings.token_type_embeddings",
    "norm": "embeddings.LayerNorm",
    "layers/query": "encoder.layer.{i}.attention.self.query",
    "layers/key": "encoder.layer.{i}.attention.self.key",
    "layers/value": "encoder.layer.{i}.attention.self.value",
    "layers/out": "encoder.layer.{i}.attention.output.dense",
    "layers/attention_norm": "encoder.layer.{i}.attention.output.LayerNorm",
    "layers/up": "encoder.layer.{i}.intermediate.dense",
    "layers/down": "encoder.layer.{i}.output.dense",
    "layers/mlp_norm": "encoder.layer.{i}.output.LayerNorm",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextSizes(encoder.EncoderSizes):
    classifier, head = "ForSequenceClassification", ("pooler", "classifier")
    token_axes: ClassVar = {"tokens/embedding": 0}
    # As in RoBERTa: positions skip the padding, and the pooler's input has dropout too.
    skips_padding: ClassVar = False

    positions: int
    types: int
    pad_token: int | None
    head_dropout: float

    def peft_task(self) -> str:
        return "SEQ_CLS" if self.labels else "FEATURE_EXTRACTION"


class TextEncoder(Published):
    """A bidirectional text encoder, as `from_hub` returns it."""

    size: TextSizes

    def __init__(self, size: TextSizes, origin: Origin, **options: Any) -> None:
        self.size, self.origin = size, origin
        table: Any = functools.partial(parts.embedding, size, **options)
        self.tokens = table(size.vocabulary, size.width, parts.tensor_axis(size.vocabulary))
        self.positions, self.types = (
            table(size.positions, size.width),
            table(size.types, size.width),
        )
        self.norm = encoder.LayerNorm(size, **options)
        self.dropout = parts.dropout(size.dropout, options["rngs"])
        self.layers = encoder.stack(size, **options)
        if size.labels:
            self.pooler = parts.linear(size, size.width, size.width, parts.WHOLE, **options)
            self.classifier = parts.linear(size, size.width, size.labels, parts.WHOLE, **options)
            self.head_dropout = parts.dropout(size.head_dropout, options["rngs"])

    def __call__(
        self, tokens: ArrayLike, mask: ArrayLike | None = None, types: ArrayLike | None = None
    ) -> Array:
        """With `labels`, the logits (batch, labels). Otherwise the `features`."""
        x = self.features(tokens, mask, types)
        if not self.size.labels:
            return x
        first = self.head_dropout(x[:, 0]) if self.size.skips_padding else x[:, 0]
        return self.classifier(self.head_dropout(jnp.tanh(self.pooler(first))))

    def features(
        self, tokens: ArrayLike, mask: ArrayLike | None = None, types: ArrayLike | None = None
    ) -> Array:
        """The last hidden states, (batch, length, width).

        Args:
            tokens: With the axes (batch, length).
            mask: Likewise, and 0 on the padding, which no token then sees.
            types: Likewise: which text of a pair each token is in. By default, the first.
        """
        size, tokens = self.size, parts.as_tokens(tokens)
        for name, array in {"mask": mask, "types": types}.items():
            if array is not None and jnp.shape(array) != tokens.shape:
                raise UsageError(
                    f"The model got {name} of shape {jnp.shape(array)}. Give it that of the "
                    f"tokens, {tokens.shape}."
                )
        positions, padding = jnp.arange(tokens.shape[1]), None
        if size.skips_padding and (padding := size.pad_token) is not None:
            positions = padding + (tokens != padding).cumsum(1) * (tokens != padding)
        if tokens.shape[1] > (most := size.positions - (0 if padding is None else padding + 1)):
            raise UsageError(
                f"The model got rows of {tokens.shape[1]} tokens, but has positions for {most}. "
                f"Tokenise with truncation=True and max_length={most}."
            )
        x = parts.look_up(self.tokens, tokens, size.pad_token)
        x += self.types(jnp.zeros(1, int) if types is None else parts.as_tokens(types))
        x += parts.look_up(self.positions, positions, padding)
        return self.layers(
            self.dropout(self.norm(x)), None if mask is None else jnp.asarray(mask) != 0
        )


def read(fields: Fields, family: type[TextSizes], stem: str) -> TextSizes:
    fields.require(position_embedding_type=("absolute",), is_decoder=OFF)
    sizes, vocabulary = encoder.read_sizes(fields, 0.1), fields.read("vocab_size", COUNT)
    any_token = values.whole(0, vocabulary - 1)
    return family(
        model=TextEncoder,
        stem=stem,
        vocabulary=vocabulary,
        positions=fields.read("max_position_embeddings", COUNT, 512),
        types=fields.read("type_vocab_size", COUNT, 2),
        pad_token=fields.read("pad_token_id", any_token, ... if family.skips_padding else None),
        head_dropout=fields.rate("classifier_dropout", sizes["dropout"]),
        **sizes,
    )
