"""What a checkpoint keeps of a stream: its `state_dict` as JSON, and checksums of examples."""

import base64
import dataclasses
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from meshfit.data.batched import is_instance
from meshfit.data.mixtures import Drawn
from meshfit.trees import Example

_MOST_VALUES = 256


def has_state(thing: object) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def encode(state: object) -> Any:
    """`state` as JSON that keeps its types, or a TypeError. A pickle would run code when read."""
    if isinstance(state, np.generic):
        state = state.item()
    if state is None or type(state) in (bool, int, str):
        return state
    if type(state) is float:
        return ["float", state.hex()]
    if type(state) is bytes:
        return ["bytes", base64.b64encode(state).decode()]
    if type(state) in (list, tuple, set):
        return [type(state).__name__, [encode(x) for x in state]]  # type: ignore[attr-defined]
    if isinstance(state, dict):
        return ["dict", [[encode(key), encode(x)] for key, x in state.items()]]
    is_tensor = is_instance(state, "torch", "Tensor")
    if is_tensor or (isinstance(state, np.ndarray) and state.dtype.kind in "biufU"):
        array = np.asarray(state)
        content = [array.dtype.str, list(array.shape), encode(array.tobytes())]
        return ["tensor" if is_tensor else "array", content]
    raise TypeError(f"it holds a {type(state).__name__}")


def decode(stored: Any) -> Any:
    """The inverse of `encode`."""
    match stored:
        case ["float", text]:
            return float.fromhex(text)
        case ["bytes", text]:
            return base64.b64decode(text)
        case ["dict", pairs]:
            return {decode(key): decode(x) for key, x in pairs}
        case ["array", [dtype, shape, content]]:
            return np.frombuffer(decode(content), dtype).reshape(shape).copy()
        case ["tensor", content]:
            import torch

            return torch.from_numpy(decode(["array", content]))
        case [kind, items]:
            return {"list": list, "tuple": tuple, "set": set}[kind](map(decode, items))
    return stored


def checksum(example: Example) -> int:
    """Tells one example from another, by its text and a spread of its numbers."""
    if isinstance(example, str | bytes):
        return zlib.crc32(example.encode(errors="replace") if isinstance(example, str) else example)
    if isinstance(example, Drawn):
        return checksum(example.example)
    if dataclasses.is_dataclass(example):
        return checksum({x.name: getattr(example, x.name) for x in dataclasses.fields(example)})
    if isinstance(example, Mapping):
        return sum(checksum(x) for x in example.values()) % 2**32
    if isinstance(example, list | tuple) and example and not isinstance(example[0], int | float):
        spread = example[:: -(-len(example) // 16)]
        return zlib.crc32(np.array([checksum(x) for x in spread], "<u4").tobytes())
    try:
        array = np.asarray(example)
    except (ValueError, TypeError, RuntimeError):
        return 0
    if array.dtype.kind not in "biufU":
        return 0
    values = array.flat[:: max(array.size // _MOST_VALUES, 1)]
    if array.dtype.kind == "f":  # Processors of two kinds may round the last bits differently.
        fractions, exponents = np.frexp(values)
        values = np.stack([fractions.astype(np.float16), exponents.astype(np.float16)])
    return zlib.crc32(values.tobytes())
