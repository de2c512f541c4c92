"""Attention lowers to cuDNN's kernels. That needs its library, but no card.

A depth over 128 does need a Hopper card, so `make accelerator` tries that.
"""

from typing import NamedTuple

import jax
import numpy as np
import pytest

from meshfit.layers import attention
from meshfit.model import site as sites

pytest.importorskip("nvidia.cudnn", reason="needs nvidia-cudnn-cu12")
pytestmark = pytest.mark.compilers


class H100(NamedTuple):
    platform: str = "gpu"
    device_kind: str = "NVIDIA H100 80GB HBM3"
    compute_capability: str = "9.0"


def documents(length):
    return np.arange(length, dtype=np.int32)[None] // 100


@pytest.mark.parametrize(
    "length, depth, options",
    [
        (256, 64, {}),
        (256, 128, {"window": 100}),
        (255, 100, {"window": 100, "segments": documents(255)}),
        (2**15, 64, {"segments": documents(2**15)}),
    ],
)
def test_cudnns_kernels_lower_for_an_h100(length, depth, options, monkeypatch):
    card = H100()
    monkeypatch.setattr(jax, "devices", lambda: [card])
    q, kv = (jax.ShapeDtypeStruct((1, length, heads, depth), "bfloat16") for heads in (4, 2))
    gradient = jax.grad(lambda *x: attention(*x, causal=True, **options).sum(), (0, 1, 2))
    with sites.current(sites.Site(card)):
        text = jax.jit(gradient).trace(q, kv, kv).lower(lowering_platforms=("cuda",)).as_text()
    assert "SoftmaxBackward" in text and "dot_general" not in text
    assert f"{2**15}x{2**15}" not in text
