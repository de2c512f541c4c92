"""The rotary position embedding, with the ways to stretch it over longer texts."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from meshfit.configs import values
from meshfit.errors import some_of
from meshfit.pretrained.fields import Fields
from meshfit.trees import wide

Rotation = tuple[Array, Array]  # Cosines and sines.
_LENGTH = "original_max_position_embeddings"
_OPTIONS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _LENGTH),
    "yarn": (
        *("factor", _LENGTH, "attention_factor", "beta_fast", "beta_slow"),
        *("mscale", "mscale_all_dim", "truncate"),
    ),
}


class Rotary(NamedTuple):
    frequencies: tuple[float, ...]
    magnitude: float = 1.0

    def at(self, positions: Array) -> Rotation:
        angles = positions[..., None, None].astype(jnp.float32) * jnp.float32(self.frequencies)
        return self.magnitude * jnp.cos(angles), self.magnitude * jnp.sin(angles)


def rotated(x: Array, cos: Array, sin: Array) -> Array:
    a, b = jnp.split(x.astype(wide(x.dtype)), 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def read(fields: Fields, head_dim: int, rope: Fields | None = None) -> Rotary:
    """From a config's `rope` section, rounded to float32 as it was when the model was trained."""
    if rope is None:
        is_older = fields.given.get("rope_scaling")
        rope = fields.section("rope_scaling" if is_older else "rope_parameters")
    kind_key = "rope_type" if "rope_type" in rope.given else "type"
    kind = rope.read(kind_key, values.text, "default")
    if kind not in _OPTIONS:
        raise rope.refusal(kind_key, f" (it has {some_of(_OPTIONS)})")
    others = rope.given.keys() - {"rope_type", "type", "rope_theta", *_OPTIONS[kind]}
    rope.require(**{name: (1,) if name == "partial_rotary_factor" else () for name in others})
    base = rope.read("rope_theta", values.number(), fields.read("rope_theta", values.number(), 1e4))
    powers = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    frequencies = 1 / (base ** powers.astype(np.float64)).astype(np.float32)
    if kind == "yarn":
        longest = fields.read("max_position_embeddings", values.number(), None)
        return _yarn(rope.over(**{_LENGTH: longest}), frequencies, base)
    options = [rope.read(name, values.number()) for name in _OPTIONS[kind]]
    if kind == "linear":
        frequencies /= options[0]
    elif kind == "llama3":
        factor, low, high, length = options
        # Slow waves are stretched by `factor`, fast ones are kept, and those between are blended.
        turns = length / (2 * np.pi / frequencies)
        kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
        frequencies = (1 - kept) * frequencies / factor + kept * frequencies
    return Rotary(tuple(frequencies.tolist()))


def _yarn(rope: Fields, frequencies: np.ndarray, base: float) -> Rotary:
    """It blends by a wave's number, and sharpens attention to make up for the stretching."""
    factor, length = (rope.read(name, values.number()) for name in ("factor", _LENGTH))
    count, any_number = len(frequencies), values.number(zero=True)

    def wave_with(turns: float) -> float:
        return count * math.log(length / (2 * math.pi * turns), base)

    def sharpening(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first = wave_with(rope.read("beta_fast", any_number, 0) or 32)
    last = wave_with(rope.read("beta_slow", any_number, 0) or 1)
    if rope.read("truncate", values.flag, True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * count - 1)
    stretched = np.clip((np.arange(count, dtype=np.float32) - first) / (last - first or 1e-3), 0, 1)
    blend = stretched * frequencies / factor + (1 - stretched) * frequencies
    own, common = (rope.read(name, any_number, 0) for name in ("mscale", "mscale_all_dim"))
    usual = sharpening(own) / sharpening(common) if own and common else sharpening(1)
    return Rotary(tuple(blend.tolist()), rope.read("attention_factor", values.number(), usual))
