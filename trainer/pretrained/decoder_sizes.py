"""A decoder's sizes and options, and the names of its weights."""

import dataclasses
from typing import ClassVar, NamedTuple

from meshfit.errors import UsageError
from meshfit.pretrained import rotary
from meshfit.pretrained.architecture import Architecture
from meshfit.trees import Json
from meshfit.weights import lazy
from meshfit.weights.lazy import Lazy

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


class Mixture(NamedTuple):
    """The experts that take the place of each layer's MLP."""

    total: int
    top_k: int
    normalize: bool
    module: str  # The published name of the whole,
    kernels: tuple[str, str, str]  # and of an expert's gate, up and down.


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderSizes(Architecture):
    """A decoder's sizes and options. Its paths are the published names, with the layers stacked."""

    prefix, classifier, head = "model", "ForSequenceClassification", ("score",)
    token_axes: ClassVar = {"embed_tokens/embedding": 0, "lm_head/kernel": 1}

    width: int
    hidden: int  # The MLP's inner width.
    heads: int
    key_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # Each layer's sliding window, or None for full attention.
    rope: rotary.Rotary
    epsilon: float
    activation: str
    attention_scale: float
    attention_dropout: float
    is_tied: bool  # Whether the output head is the token embedding.
    pad_token: int | None
    end_tokens: tuple[int, ...]
    biased: frozenset[str] = frozenset()  # From "qkv", "out" and "mlp".
    has_head_norms: bool = False
    has_output_norms: bool = False  # On the results of attention and the MLP too.
    norm_offset: float = 0  # Added to each norm's scale.
    embedding_scale: float = 1
    window_rope: rotary.Rotary | None = None  # For the layers with a window, if it is another.
    experts: Mixture | None = None

    @property
    def layers(self) -> int:
        return len(self.windows)

    def name_of(self, path: str) -> str:
        if not (self.experts and path.startswith("layers/mlp/")):
            return super().name_of(path)
        kernels = dict(zip(("gate", "up", "down"), self.experts.kernels, strict=True))
        own = f"experts.{{j}}.{kernels[leaf]}" if (leaf := path[11:]) in kernels else "gate"
        return f"model.layers.{{i}}.{self.experts.module}.{own}.weight.T"

    def module_name(self, path: str) -> str:
        if path in ("lm_head", "score"):
            return f"/{path}"
        return path.replace("layers/", "layers/{i}/").replace("/", ".")

    def loaded_name(self, name: str) -> str | None:
        return None if self.experts and f".{self.experts.module}." in name else name

    def as_published(self, weights: dict[str, Lazy], owner: str) -> dict[str, Lazy]:
        if self.is_tied and HEAD in weights:
            head = weights.pop(HEAD)
            if not lazy.looks_the_same(head, weights.setdefault(EMBEDDING, head)):
                raise UsageError(
                    f"The config of {owner} has tie_word_embeddings=True, but its weights have a "
                    f"different {HEAD}. In a copy of it, set that field to false."
                )
        return _one_by_one(weights, self.experts) if self.experts else weights

    def peft_task(self) -> str:
        return "SEQ_CLS" if self.labels else "CAUSAL_LM"

    def has_prefix(self, config: Json) -> bool:
        return True


def _one_by_one(weights: dict[str, Lazy], experts: Mixture) -> dict[str, Lazy]:
    """Takes apart experts that were saved as `transformers` holds them, a layer's in two arrays."""
    for name in [name for name in weights if name.endswith(".mlp.experts.gate_up_proj")]:
        old = name.removesuffix(".experts.gate_up_proj")
        new = old.removesuffix("mlp") + experts.module
        if not {f"{old}.experts.down_proj", f"{old}.gate.weight"} <= weights.keys():
            continue  # They are reported as missing.
        both, down = weights.pop(name), weights.pop(f"{old}.experts.down_proj")
        weights[f"{new}.gate.weight"] = weights.pop(f"{old}.gate.weight")
        half = both.shape[1] // 2
        kinds = (both, 0, half), (both, half, half), (down, 0, down.shape[1])
        for kernel, (array, first, rows) in zip(experts.kernels, kinds, strict=True):
            for j in range(array.shape[0]):
                weights[f"{new}.experts.{j}.{kernel}.weight"] = lazy.rows_of(array, j, first, rows)
    return weights
