"""Reads LoRA adapters as `peft` saves them."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from meshfit.configs import limits, stored, values
from meshfit.errors import UsageError
from meshfit.weights.lazy import Index, Lazy

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."
_FACTOR = re.compile(r"(?P<module>.*)\.lora_(?P<letter>[AB])\.weight")
# Options under which an adapter is more than two factors on the base as it was published.
_UNIMPLEMENTED = (
    *("use_dora", "lora_bias", "trainable_token_indices", "layer_replication", "use_qalora"),
    *("target_parameters", "alora_invocation_tokens", "arrow_config", "use_bdlora"),
)
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")


class Factors(NamedTuple):
    """One layer's adapter, which adds `scale * down @ up` to a kernel of (inputs, outputs)."""

    down: Lazy
    up: Lazy
    scale: float


def is_from_peft(arrays: Mapping[str, Any]) -> bool:
    return any(name.startswith(PREFIX) for name in arrays)


def with_scales(arrays: dict[str, Lazy], config_file: Path) -> dict[str, Lazy]:
    """An adapter's `arrays`, whose factors know what the config multiplies them by."""
    content = limits.read_bytes(config_file, limits.CONFIG_BYTES, "Check that it is an adapter's.")
    config = stored.parse_json(content, config_file)
    faults = [name for name in _UNIMPLEMENTED if config.get(name)]
    faults += ["peft_type"] * (config.get("peft_type") != "LORA")
    faults += ["init_lora_weights"] * (config.get("init_lora_weights") not in _PLAIN_STARTS)
    if faults:
        raise UsageError(
            f"{config_file} has {faults[0]}={config.get(faults[0])!r:.100}, and meshfit reads "
            "plain LoRA only. Merge it into its base with peft's merge_and_unload, and start from "
            "that."
        )

    def scaled(module: str, rank: int, array: Lazy) -> Lazy:
        patterns = (config.get("alpha_pattern") or {}).items()
        own = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
        given = next(own, config.get("lora_alpha", 8))
        alpha = values.read_argument(f"In {config_file}, lora_alpha", given, values.number())
        scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
        return dataclasses.replace(array, lora_scale=scale)

    factors = ((name, _FACTOR.fullmatch(name.removeprefix(PREFIX))) for name in arrays)
    return arrays | {
        name: scaled(found["module"], arrays[name].shape[0], arrays[name])
        for name, found in factors
        if found and found["letter"] == "A"
    }


def taken_apart(given: Mapping[str, Any]) -> tuple[dict[str, Factors], dict[str, Any]]:
    """The factors and the other arrays that are from `peft`, by the name of the base's weight."""
    own = {name.removeprefix(PREFIX): x for name, x in given.items() if name.startswith(PREFIX)}
    factors, others = {}, {}
    for name, array in own.items():
        if not (found := _FACTOR.fullmatch(name)):
            others[name.replace(".base_layer.", ".")] = array
            continue
        down, up = (own.get(f"{found['module']}.lora_{letter}.weight") for letter in "AB")
        scale = getattr(down, "lora_scale", None)
        if not (scale and isinstance(down, Lazy) and isinstance(up, Lazy) and len(up.shape) == 2):
            raise UsageError(
                f"{PREFIX}{name} is not half of a linear layer's adapter with a known scale. Give "
                f"init_from or read_weights the folder that has {ADAPTER_CONFIG}."
            )
        factors[f"{found['module']}.weight"] = Factors(down.T, up.T, scale)
    return factors, others


def joined(
    layers: Sequence[Factors | None], down: tuple[int, ...], up: tuple[int, ...], scale: float
) -> tuple[np.ndarray, np.ndarray]:
    """The factors of stacked `layers` in these shapes, which add the same at `scale`.

    A layer that had no adapter borrows another's `down`, and adds nothing until it trains.
    """
    some = next(filter(None, layers))
    downs = [np.asarray((each or some).down, np.float32) for each in layers]
    ups = [
        np.asarray((x or some).up, np.float32) * np.float32(x.scale / scale if x else 0)
        for x in layers
    ]
    return np.reshape(downs, down), np.reshape(ups, up)


def change(factors: Factors, is_transposed: bool) -> Lazy:
    """What an adapter adds to its kernel. `is_transposed` says that the outputs come first."""
    left, right = (factors.up.T, factors.down.T) if is_transposed else (factors.down, factors.up)

    def read(index: Index) -> np.ndarray:
        rows, columns = index
        product = np.asarray(left, np.float32)[rows] @ np.asarray(right, np.float32)[:, columns]
        return np.float32(factors.scale) * product

    return Lazy((left.shape[0], right.shape[1]), read)
