"""ResNet, with basic or bottleneck blocks."""

import dataclasses
import functools
from typing import Any

import jax
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from meshfit.configs import values
from meshfit.pretrained import parts
from meshfit.pretrained.architecture import Architecture, Published
from meshfit.pretrained.fields import COUNT, LAYERS, Fields
from meshfit.weights.hub import Origin


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResNetSizes(Architecture):
    prefix, classifier, head = "resnet", "ForImageClassification", ("classifier",)

    channels: int
    widths: tuple[int, ...]  # The stem's, and then each stage's.
    depths: tuple[int, ...]
    activation: str
    has_bottlenecks: bool
    first_stage_strides: bool
    strides_early: bool  # In a bottleneck's first convolution, not its second.

    def module_name(self, path: str) -> str:
        first, *rest = path.split("/")
        if first == "stages":
            return f"encoder.stages.{rest[0]}.layers.{'.'.join(rest[1:])}"
        return ".".join(["embedder.embedder", *rest]) if first == "stem" else "/classifier.1"


class BatchNorm(nnx.BatchNorm):
    """PyTorch's, whose running variance is the unbiased one."""

    def __call__(self, x: Array, use_running_average: bool | None = None, **options: Any) -> Array:
        kept = self.momentum * self.var[...]
        y = nnx.BatchNorm.__call__(self, x, use_running_average, **options)
        if not (self.use_running_average if use_running_average is None else use_running_average):
            # 1 / (count - 1), in the one form that is proven to be a statistic of a microbatch.
            share = jax.lax.div(1.0, float(x.size // x.shape[-1]))
            self.var[...] += (self.var[...] - kept) * share / jax.lax.max(1 - share, share)
        return y


class ConvNorm(nnx.Module):
    def __init__(self, inputs: int, outputs: int, side: int, stride: int, **options: Any) -> None:
        init = nnx.initializers.variance_scaling(2, "fan_out", "normal")
        self.convolution = nnx.Conv(
            inputs,
            outputs,
            (side, side),
            stride,
            padding=side // 2,
            use_bias=False,
            kernel_init=init,
            **options,
        )
        self.normalization = BatchNorm(
            outputs, momentum=0.9, use_running_average=True, use_fast_variance=False, **options
        )

    def __call__(self, x: Array) -> Array:
        return self.normalization(self.convolution(x))


class ResidualBlock(nnx.Module):
    def __init__(
        self, size: ResNetSizes, inputs: int, outputs: int, stride: int, **options: Any
    ) -> None:
        shapes = [(inputs, outputs, 3, stride), (outputs, outputs, 3, 1)]
        if size.has_bottlenecks:
            inner, (first, second) = (
                outputs // 4,
                (stride, 1) if size.strides_early else (1, stride),
            )
            shapes = [(inputs, inner, 1, first), (inner, inner, 3, second), (inner, outputs, 1, 1)]
        self.activation = size.activation
        self.layer = nnx.List(ConvNorm(*shape, **options) for shape in shapes)
        is_alike = inputs == outputs and stride == 1
        self.shortcut = None if is_alike else ConvNorm(inputs, outputs, 1, stride, **options)

    def __call__(self, x: Array) -> Array:
        y = x
        for layer in self.layer[:-1]:
            y = jax.nn.relu(layer(y))  # As in `transformers`, whatever the config's activation.
        y = self.layer[-1](y) + (self.shortcut(x) if self.shortcut else x)
        return parts.ACTIVATIONS[self.activation](y)


class ResNet(Published):
    """A residual network, as `from_hub` returns it."""

    size: ResNetSizes

    def __init__(self, size: ResNetSizes, origin: Origin, **options: Any) -> None:
        self.size, self.origin = size, origin
        self.stem = ConvNorm(size.channels, size.widths[0], 7, 2, **options)
        block: Any = functools.partial(ResidualBlock, size, **options)
        stages = []
        for i, depth in enumerate(size.depths):
            inputs, outputs = size.widths[i : i + 2]
            first = block(inputs, outputs, 2 if i or size.first_stage_strides else 1)
            stages.append(
                nnx.List([first, *(block(outputs, outputs, 1) for _ in range(depth - 1))])
            )
        self.stages = nnx.List(stages)
        if size.labels:
            self.classifier = parts.linear(
                size, size.widths[-1], size.labels, parts.WHOLE, **options
            )

    def __call__(self, images: ArrayLike) -> Array:
        """With `labels`, the logits (batch, labels). Otherwise the `features`."""
        x = self.features(images)
        return self.classifier(x.mean((1, 2))) if self.size.labels else x

    def features(self, images: ArrayLike) -> Array:
        """The last stage's result, (batch, height, width, channels)."""
        x = self.stem(parts.as_images(images, None, None, self.size.channels))
        x = nnx.max_pool(parts.ACTIVATIONS[self.size.activation](x), (3, 3), (2, 2), ((1, 1),) * 2)
        for stage in self.stages:
            for block in stage:
                x = block(x)
        return x


def read(fields: Fields) -> Architecture:
    widths = fields.read("hidden_sizes", values.several(COUNT), (256, 512, 1024, 2048))
    depths = fields.read("depths", values.several(LAYERS), (3, 4, 6, 3))
    if not 0 < len(depths) == len(widths):
        raise fields.refusal("depths", ", as it takes one for each of hidden_sizes")
    fields.require(layer_type=("basic", "bottleneck"))
    return ResNetSizes(
        model=ResNet,
        stem="ResNet",
        channels=fields.read("num_channels", COUNT, 3),
        widths=(fields.read("embedding_size", COUNT, 64), *widths),
        depths=depths,
        activation=parts.read_activation(fields, "hidden_act", "relu"),
        has_bottlenecks=fields.given.get("layer_type") != "basic",
        first_stage_strides=fields.read("downsample_in_first_stage", values.flag, False),
        strides_early=fields.read("downsample_in_bottleneck", values.flag, False),
    )
