"""The vision transformer."""

import dataclasses
import math
from typing import Any, ClassVar

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from meshfit.configs import values
from meshfit.pretrained import encoder, parts
from meshfit.pretrained.architecture import Architecture, Published
from meshfit.pretrained.fields import COUNT, Fields
from meshfit.weights.hub import Origin

# Parts of the published names, and what `transformers` calls them once they are loaded.
_RENAMED = {
    "encoder.layer.": "layers.",
    "attention.attention.query": "attention.q_proj",
    "attention.attention.key": "attention.k_proj",
    "attention.attention.value": "attention.v_proj",
    "attention.output.dense": "attention.o_proj",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class VitSizes(encoder.EncoderSizes):
    prefix, classifier, head = "vit", "ForImageClassification", ("classifier",)
    modules: ClassVar = {
        "class_token": "embeddings.cls_token",
        "positions": "embeddings.position_embeddings",
        "patches": "embeddings.patch_embeddings.projection",
        "layers/attention_norm": "encoder.layer.{i}.layernorm_before",
        "layers/query": "encoder.layer.{i}.attention.attention.query",
        "layers/key": "encoder.layer.{i}.attention.attention.key",
        "layers/value": "encoder.layer.{i}.attention.attention.value",
        "layers/out": "encoder.layer.{i}.attention.output.dense",
        "layers/mlp_norm": "encoder.layer.{i}.layernorm_after",
        "layers/up": "encoder.layer.{i}.intermediate.dense",
        "layers/down": "encoder.layer.{i}.output.dense",
        "norm": "layernorm",
        "classifier": "/classifier",
    }

    image: tuple[int, ...]  # Height and width.
    patch: tuple[int, ...]
    channels: int

    def loaded_name(self, name: str) -> str:
        for old, new in _RENAMED.items():
            name = name.replace(old, new)
        return name


class Vit(Published):
    """A vision transformer, as `from_hub` returns it."""

    size: VitSizes

    def __init__(self, size: VitSizes, origin: Origin, **options: Any) -> None:
        self.size, self.origin = size, origin
        init, rngs = nnx.initializers.normal(size.init_stddev), options["rngs"]
        count = 1 + math.prod(a // b for a, b in zip(size.image, size.patch, strict=True))
        self.class_token, self.positions = (
            nnx.Param(init(rngs.params(), (1, rows, size.width), options["param_dtype"]))
            for rows in (1, count)
        )
        shape = size.channels, size.width, size.patch, size.patch
        self.patches = nnx.Conv(*shape, padding="VALID", kernel_init=init, **options)
        self.dropout = parts.dropout(size.dropout, rngs)
        self.layers = encoder.stack(size, **options)
        self.norm = encoder.LayerNorm(size, **options)
        if size.labels:
            self.classifier = parts.linear(size, size.width, size.labels, parts.WHOLE, **options)

    def __call__(self, images: ArrayLike) -> Array:
        """With `labels`, the logits (batch, labels). Otherwise the `features`."""
        x = self.features(images)
        return self.classifier(x[:, 0]) if self.size.labels else x

    def features(self, images: ArrayLike) -> Array:
        """The last hidden states, (batch, 1 + patches, width), with the class token's first."""
        images = parts.as_images(images, *self.size.image, self.size.channels)
        x = self.patches(images).reshape(len(images), -1, self.size.width)
        first = jnp.broadcast_to(self.class_token[...], (len(x), 1, self.size.width))
        x = jnp.concatenate([first, x], 1, dtype=images.dtype) + self.positions[...]
        return self.norm(self.layers(self.dropout(x), None))


def read(fields: Fields) -> Architecture:
    def pair(name: str, default: int) -> tuple[int, ...]:
        if len(sides := fields.read(name, values.several(COUNT), (default,))) not in (1, 2):
            raise fields.refusal(name)
        return sides[0], sides[-1]

    return VitSizes(
        model=Vit,
        stem="ViT",
        image=pair("image_size", 224),
        patch=pair("patch_size", 16),
        channels=fields.read("num_channels", COUNT, 3),
        has_qkv_bias=fields.read("qkv_bias", values.flag, True),
        norms_first=True,
        **encoder.read_sizes(fields, 0),
    )
