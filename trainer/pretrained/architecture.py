"""What every family of published models provides, and how a config finds its family."""

import dataclasses
import importlib
import pkgutil
from collections.abc import Callable, Mapping
from typing import ClassVar

from flax import nnx

from meshfit.configs import values
from meshfit.errors import UsageError, some_of
from meshfit.pretrained import families
from meshfit.pretrained.fields import OFF, Fields
from meshfit.trees import Json
from meshfit.weights.hub import Origin
from meshfit.weights.lazy import Lazy

# Flax's names for a layer's arrays, as PyTorch has them.
_LEAVES = {
    **{"kernel": "weight.T", "scale": "weight", "embedding": "weight", "bias": "bias"},
    **{"mean": "running_mean", "var": "running_var"},
}
_UNIMPLEMENTED = (
    *("quantization_config", "compression_config", "quantization"),
    *("add_cross_attention", "per_layer_config", "pruned_heads"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """A published model's sizes and options, and the names of its weights.

    Attributes:
        model: Makes it with fresh weights, from this, its origin, `param_dtype` and `rngs`.
        stem: What the names of its classes in `transformers` begin with.
        labels: The size of its classification head, if it has one.
        vocabulary: The rows of its token tables, of which the last `added_tokens` are new.
    """

    # What the names of the weights begin with, except the heads', in a class that has a head.
    prefix: ClassVar[str]
    # The end of the name of its class with a classification head.
    classifier: ClassVar[str]
    # The published name of each module, or array, whose path is not that. {i} is a layer's number
    # and {j} an expert's. They lack `prefix`, unless they are in a head, and so begin with "/".
    modules: ClassVar[Mapping[str, str]] = {}
    # The modules that only `labels` brings.
    head: ClassVar[tuple[str, ...]]
    # The arrays that have an entry for each token, and the axis of those.
    token_axes: ClassVar[Mapping[str, int]] = {}

    model: Callable[..., "Published"]
    stem: str
    init_stddev: float = 0.02
    labels: int | None = None
    vocabulary: int = 0
    added_tokens: int = 0

    def name_of(self, path: str) -> str:
        """The published name of the array at `path`, in the form that `weight_names` takes."""
        module, _, leaf = path.rpartition("/")
        if path in self.modules:
            name = self.modules[path]
        else:
            name = f"{self.module_name(module)}.{_LEAVES[leaf]}"
        return name[1:] if name.startswith("/") else f"{self.prefix}.{name}"

    def module_name(self, path: str) -> str:
        return self.modules[path]

    def loaded_name(self, name: str) -> str | None:
        """What `transformers` renames a published weight to as it loads it, which `peft` goes by.
        None if it merges the weight with others."""
        return name

    def as_published(self, weights: dict[str, Lazy], owner: str) -> dict[str, Lazy]:
        """The weights of a file, in the form that `name_of` names, if it has them in another."""
        return weights

    def peft_task(self) -> str | None:
        return None

    def has_prefix(self, config: Json) -> bool:
        """Whether the class that the exported `config` names has a head, and so `prefix`."""
        return not all(name.endswith("Model") for name in config.get("architectures") or ())

    def with_options(self, labels: int | None, added_tokens: int) -> "Architecture":
        grown = self.vocabulary + added_tokens
        return dataclasses.replace(self, labels=labels, vocabulary=grown, added_tokens=added_tokens)

    def is_in_head(self, path: str) -> bool:
        return path.partition("/")[0] in self.head

    def is_new(self, path: str) -> bool:
        """Whether an array may differ from the published one before any training."""
        return self.is_in_head(path) or (bool(self.added_tokens) and path in self.token_axes)


class Published(nnx.Module):
    """The base class of what `from_hub` returns."""

    size: Architecture
    origin: Origin


def architecture_of(config: Json, owner: str) -> Architecture:
    """Reads a config by the module in `families/` that is named for its `model_type`."""
    fields, kind = Fields(config, owner), config.get("model_type")
    known = [module.name for module in pkgutil.iter_modules(families.__path__)]
    if not isinstance(kind, str) or kind.replace("-", "_") not in known:
        raise fields.refusal("model_type", f" (it has {some_of(known, len(known))})")
    fields.require(**dict.fromkeys(_UNIMPLEMENTED, OFF))
    if "AutoModel" in str(config.get("auto_map")):
        raise fields.refusal("auto_map", ", as it runs no repository's code")
    fields.read("architectures", values.several(values.text), ())
    return importlib.import_module(f"{families.__name__}.{kind.replace('-', '_')}").read(fields)


def with_arguments(size: Architecture, labels: object, vocabulary: object) -> Architecture:
    """`size`, with those two arguments of `from_hub`."""
    count = values.optional(values.whole(1, 2**24))
    classes = values.read_argument("from_hub: labels", labels, count)
    tokens = values.read_argument("from_hub: vocabulary", vocabulary, count) or size.vocabulary
    if tokens and not size.vocabulary:
        raise UsageError(f"from_hub: a {size.stem} has no tokens. Leave vocabulary out.")
    if tokens < size.vocabulary:
        raise UsageError(
            f"from_hub: vocabulary={tokens} is less than the {size.vocabulary} rows that the model "
            "has, so there is room for those tokens. Leave vocabulary out."
        )
    return size.with_options(classes, tokens - size.vocabulary)
