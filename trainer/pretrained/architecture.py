"""Reads a decoder's sizes from a `transformers` config, and refuses what is not implemented."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from meshfit.configs import limits, stored, values
from meshfit.errors import UsageError, some_of
from meshfit.trees import Json

MOST_LAYERS = 4096

_QWEN = {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
# By family, what `transformers` takes for a field that is left out.
_DEFAULTS: dict[str, Json] = {
    "llama": {"eos_token_id": 2},
    "mistral": {"eos_token_id": 2, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
# Fields that change the result, and the values of each that are implemented, besides null.
_IMPLEMENTED: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "is_causal": (True,),
    **dict.fromkeys(
        ("embedding_multiplier", "residual_multiplier", "logit_scale", "logits_scaling"), (1,)
    ),
    **dict.fromkeys(
        (
            *("attention_dropout", "quantization_config", "compression_config", "quantization"),
            *("rope_interleaved", "use_mrope", "no_rope_layers", "dual_chunk_attention_config"),
            *("attn_logit_softcapping", "final_logit_softcapping", "attention_multiplier"),
            *("attention_chunk_size", "use_bidirectional_attention", "add_cross_attention"),
            *("num_experts", "num_local_experts", "per_layer_config", "clip_qkv", "pruned_heads"),
        ),
        (0, {}, []),
    ),
}
_ROTARY = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A decoder's sizes and options."""

    vocabulary: int
    width: int
    hidden: int  # The MLP's inner width.
    heads: int
    key_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # Each layer's sliding window, or None for full attention.
    frequencies: tuple[float, ...]  # Of the rotary position embedding.
    epsilon: float
    init_stddev: float
    is_tied: bool  # Whether the output head is the token embedding.
    has_head_norms: bool
    biased: frozenset[str]  # From "qkv", "out" and "mlp".
    pad_token: int | None
    end_tokens: tuple[int, ...]

    @property
    def layers(self) -> int:
        return len(self.windows)


def read_json(file: Path) -> Json:
    try:
        content = limits.read_bytes(file, limits.CONFIG_BYTES, "Check that it is a model's config.")
    except OSError as error:
        raise UsageError(
            f"{file} cannot be read ({error.strerror}). If it is a link into the Hub's cache, copy "
            "the folder again with `cp -rL`."
        ) from None
    return stored.parse_json(content, file)


class _Fields:
    """Reads the fields of a config, with errors that name `owner`, the model that it is of."""

    def __init__(self, given: Json, owner: str, prefix: str = "") -> None:
        self.given, self.owner, self._prefix = given, owner, prefix

    def read(self, name: str, reader: values.Reader, default: Any = ...) -> Any:
        if (value := self.given.get(name)) is None and default is not ...:
            return default
        where = f"In the config of {self.owner}, {self._prefix}{name}"
        return values.read_argument(where, value, reader)

    def refusal(self, name: str, but: str = "") -> UsageError:
        return UsageError(
            f"The config of {self.owner} has {self._prefix}{name}={self.given.get(name)!r:.200}, "
            f"which from_hub does not implement{but}. Choose another model, or write your own, and "
            "load these weights with init_from and weight_names."
        )


def architecture_of(config: Json, owner: str) -> Architecture:
    family = config.get("model_type")
    if not (isinstance(family, str) and family in _DEFAULTS):
        raise _Fields(config, owner).refusal("model_type", f" (it has {some_of(_DEFAULTS)})")
    fields = _Fields(_DEFAULTS[family] | dict(config), owner)
    _refuse_unimplemented(fields)
    count = values.whole(1, 2**24)
    width, heads = fields.read("hidden_size", count), fields.read("num_attention_heads", count)
    key_heads = fields.read("num_key_value_heads", count, heads)
    head_dim = fields.read("head_dim", values.whole(2, 2**16), width // heads)
    if heads % key_heads:
        raise fields.refusal("num_key_value_heads", f", as it does not divide {heads} heads")
    if head_dim % 2 or not head_dim:
        raise fields.refusal("head_dim", f", as a head of {head_dim} cannot be rotated in pairs")
    vocabulary = fields.read("vocab_size", count)
    padding = fields.read("pad_token_id", values.whole(-vocabulary, vocabulary - 1), None)
    return Architecture(
        vocabulary=vocabulary,
        width=width,
        hidden=fields.read("intermediate_size", count),
        heads=heads,
        key_heads=key_heads,
        head_dim=head_dim,
        windows=_windows(fields, family),
        frequencies=_frequencies(fields, head_dim),
        epsilon=fields.read("rms_norm_eps", values.number(), 1e-6),
        init_stddev=fields.read("initializer_range", values.number(zero=True), 0.02),
        is_tied=fields.read("tie_word_embeddings", values.flag, False),
        has_head_norms=family == "qwen3",
        biased=_biased(fields, family),
        pad_token=None if padding is None else padding % vocabulary,
        end_tokens=end_tokens(fields.given, owner),
    )


def end_tokens(config: Json, owner: str) -> tuple[int, ...]:
    return _Fields(config, owner).read("eos_token_id", values.several(values.whole(0)), ())


def _refuse_unimplemented(fields: _Fields) -> None:
    for name, implemented in _IMPLEMENTED.items():
        if fields.given.get(name) not in (None, *implemented):
            raise fields.refusal(name)
    if "AutoModel" in str(fields.given.get("auto_map")):
        raise fields.refusal("auto_map", ", as it runs no repository's code")
    classes = fields.read("architectures", values.several(values.text), ())
    if not all(name.endswith(("ForCausalLM", "Model")) for name in classes):
        raise fields.refusal("architectures", ", as its head predicts the next token")


def _biased(fields: _Fields, family: str) -> frozenset[str]:
    biased = {"qkv"} if family == "qwen2" else set()
    if fields.read("attention_bias", values.flag, False):
        if family == "mistral":
            raise fields.refusal("attention_bias", f" for {family}")
        biased |= {"qkv"} if family == "qwen2" else {"qkv", "out"}
    if fields.read("mlp_bias", values.flag, False):
        if family != "llama":
            raise fields.refusal("mlp_bias", f" for {family}")
        biased.add("mlp")
    return frozenset(biased)


def _windows(fields: _Fields, family: str) -> tuple[int | None, ...]:
    layers = fields.read("num_hidden_layers", values.whole(1, MOST_LAYERS))
    window, first = None, 0
    if family.startswith("qwen"):
        first = fields.read("max_window_layers", values.whole(0), 0)
    if not family.startswith("qwen") or fields.read("use_sliding_window", values.flag, False):
        window = fields.read("sliding_window", values.whole(1), None)
    if window and family == "llama":
        raise fields.refusal("sliding_window", f" for {family}")
    kinds = fields.read("layer_types", values.several(values.text), None)
    if kinds is None:
        return tuple(window if layer >= first else None for layer in range(layers))
    known = {"full_attention": None} | ({"sliding_attention": window} if window else {})
    if len(kinds) != layers or not set(kinds) <= set(known):
        raise fields.refusal("layer_types", f" (it takes {layers} of {some_of(known)})")
    return tuple(known[kind] for kind in kinds)


def _frequencies(fields: _Fields, head_dim: int) -> tuple[float, ...]:
    """The rotary frequencies, rounded to float32 as they were when the model was trained."""
    key = "rope_scaling" if fields.given.get("rope_scaling") else "rope_parameters"
    if not isinstance(given := fields.given.get(key) or {}, dict):
        raise fields.refusal(key)
    rope = _Fields(given, fields.owner, f"{key}.")
    kind_key = "rope_type" if "rope_type" in given else "type"
    kind = rope.read(kind_key, values.text, "default")
    if kind not in _ROTARY:
        raise rope.refusal(kind_key, f" (it has {some_of(_ROTARY)})")
    for name, value in given.items():
        is_known = name in ("rope_type", "type", "rope_theta", *_ROTARY[kind])
        if not (is_known or value in (None, *_IMPLEMENTED.get(name, ()))):
            raise rope.refusal(name)
    base = rope.read("rope_theta", values.number(), fields.read("rope_theta", values.number(), 1e4))
    powers = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    frequencies = 1 / (base ** powers.astype(np.float64)).astype(np.float32)
    options = [rope.read(name, values.number()) for name in _ROTARY[kind]]
    if kind == "linear":
        frequencies /= options[0]
    elif kind == "llama3":
        factor, low, high, length = options
        # Slow waves are stretched by `factor`, fast ones are kept, and those between are blended.
        turns = length / (2 * np.pi / frequencies)
        kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
        frequencies = (1 - kept) * frequencies / factor + kept * frequencies
    return tuple(frequencies.tolist())
