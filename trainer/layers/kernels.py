"""Chooses the fastest attention kernel that takes a call's arrays on a device."""

import importlib.util
from typing import NamedTuple

import jax
import jax.numpy as jnp

from meshfit.layers import blockwise, fused
from meshfit.model.policy import AttentionCall

TRITON_KERNEL = "jax.experimental.pallas.ops.gpu.attention"  # jax 0.12 has dropped it.
_HALVES = (jnp.bfloat16, jnp.float16)
# Padding to a kernel's smallest block would cost more than fusing saves.
_SHORTEST = 128


class Choice(NamedTuple):
    """A kernel, and if it is not the platform's best, the reason."""

    kernel: fused.Kernel
    name: str
    reason: str = ""

    def __str__(self) -> str:
        return f"{self.name}, since {self.reason}" if self.reason else self.name


def fallback(reason: str) -> Choice:
    return Choice(blockwise.attend, "blockwise in plain XLA", reason)


def choose(device: jax.Device, call: AttentionCall) -> Choice:
    if device.platform == "tpu":
        return for_tpu(call)
    if device.platform == "cpu":
        return fallback("a CPU has no fused kernel")
    # Neither cuDNN's kernel nor Triton runs on a card older than Ampere.
    if not device.device_kind.startswith("NVIDIA") or float(device.compute_capability) < 8:
        return fallback("the fused kernels need an NVIDIA GPU from Ampere on")
    if reason := _why_not_cudnn(call, is_hopper=int(float(device.compute_capability)) == 9):
        return without_cudnn(call, reason)
    if device not in jax.devices():  # cuDNN is asked for its plan while compiling.
        return without_cudnn(call, "cuDNN needs the card to be there")
    return Choice(fused.cudnn, "cuDNN")


def _why_not_cudnn(call: AttentionCall, is_hopper: bool) -> str:
    deepest = 256 if is_hopper else 128
    if call.dtype not in _HALVES:
        return f"cuDNN takes no {call.dtype}; precision='bfloat16' would use it"
    if min(call.queries, call.keys) < _SHORTEST:
        return f"fewer than {_SHORTEST} positions gain nothing from fusing"
    if call.causal and call.queries != call.keys:
        return "the queries of causal attention are not as many as its keys"
    if call.depth > deepest:
        return f"cuDNN takes a depth of at most {deepest} on this card"
    if call.has_segments and call.queries > fused.LONGEST_MASK:
        room = deepest - fused.code_depth(call.queries)
        if call.depth > room or call.scale < 2**-10:
            return (
                f"cuDNN takes segments for {fused.LONGEST_MASK:,} positions, and for more only at "
                f"a depth of at most {room} and a usual scale"
            )
    return ""


def without_cudnn(call: AttentionCall, reason: str) -> Choice:
    """For an NVIDIA GPU."""
    fits = call.dtype in (*_HALVES, jnp.float32) and 16 <= call.depth <= 128 and not call.window
    if fits and call.queries == call.keys >= _SHORTEST and importlib.util.find_spec(TRITON_KERNEL):
        return Choice(fused.triton, "Pallas through Triton", reason)
    return fallback(reason)


def for_tpu(call: AttentionCall) -> Choice:
    if call.dtype not in (jnp.bfloat16, jnp.float32) or call.depth not in (64, 128, 256):
        return fallback("splash attention takes bfloat16 or float32, at a depth of 64, 128 or 256")
    if not call.queries == call.keys >= _SHORTEST:
        return fallback(f"splash attention takes as many queries as keys, and {_SHORTEST} or more")
    return Choice(fused.splash, "splash attention")
