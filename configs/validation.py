"""Checks a whole config before anything is built."""

import warnings
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from meshfit.configs.defaults import default_config
from meshfit.configs.keys import KEYS
from meshfit.configs.values import read_argument
from meshfit.errors import UsageError


def read_key(name: str, value: object) -> Any:
    """Checks a value for the built-in key `name`, and returns it in its standard form."""
    return read_argument(name, value, KEYS[name].read)


def complete(config: ConfigDict | Mapping[str, Any]) -> ConfigDict:
    """A copy of `config` with the missing keys at their defaults."""
    if not isinstance(config, ConfigDict | Mapping):
        raise UsageError(
            f"Expected a config, not {type(config).__name__}. Start from meshfit.default_config()."
        )
    result = default_config()
    for key, value in (config.to_dict() if isinstance(config, ConfigDict) else config).items():
        result[key] = value
    return result


def validate(config: ConfigDict | Mapping[str, Any]) -> ConfigDict:
    """A complete, checked copy of `config`, with each value in its standard form."""
    result = complete(config)
    for name in KEYS:
        result[name] = read_key(name, result[name])
    if "auto" in result.remat and len(result.remat) > 1:
        raise UsageError(f"remat={result.remat} has 'auto' beside a class. Give one or the other.")
    if result.microbatches != "auto" and result.microbatches > result.batch_size:
        raise UsageError(
            f"microbatches={result.microbatches} is more than batch_size={result.batch_size}. "
            "batch_size is the whole batch, which microbatches splits: lower microbatches."
        )
    for name in ("optimizer.decay_steps", "optimizer.final_scale"):
        if result[name] and result.optimizer.schedule == "constant":
            raise UsageError(
                f"{name}={result[name]} needs a decay. Set optimizer.schedule to 'cosine' or "
                "'linear'."
            )
    if result.optimizer.final_scale > 1:
        raise UsageError(
            f"optimizer.final_scale={result.optimizer.final_scale} is a share of the peak rate. "
            "Give a number from 0 to 1."
        )
    if "activations" in result.offload and not result.remat:
        raise UsageError(
            "offload='activations' moves the inputs of rematerialised blocks, but remat names "
            "none. Set remat to your block's class, or leave 'activations' out."
        )
    for name in ("lora.alpha", "lora.targets", "lora.train"):
        if result[name] and not result.lora.rank:
            warnings.warn(f"{name} has no effect until lora.rank is set.", stacklevel=1)
    devices = result.strategy.devices
    if len(set(devices)) < len(devices):
        raise UsageError(f"strategy.devices={devices} repeats a device. Name each one once.")
    for name in ("checkpoint.best", "profile.start"):
        if result[name] is not None and result.workdir is None:
            raise UsageError(f"{name}={result[name]!r} needs somewhere to write. Set workdir.")
    return result


def with_changes(config: ConfigDict, changes: Mapping[str, Any]) -> ConfigDict:
    """A checked copy of `config` with some dotted keys replaced."""
    result = complete(config)
    for name, value in changes.items():
        result[name] = value
    return validate(result)


def auto_keys(config: ConfigDict) -> set[str]:
    """The keys of a checked config that are left for the planner to choose."""
    keys = "strategy.name", "microbatches", "remat"
    return {key for key in keys if config[key] in ("auto", ("auto",))}


def before_choosing(config: ConfigDict) -> ConfigDict:
    """A checked config with one microbatch and no remat, where those are "auto"."""
    keys, changes = auto_keys(config), dict[str, Any]()
    if "microbatches" in keys:
        changes["microbatches"] = 1
    if "remat" in keys:
        changes |= {"remat": (), "remat_policy": None, "offload": ()}
    return with_changes(config, changes) if changes else config
