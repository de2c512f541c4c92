"""Preset: parameters, gradients and the optimizer's state are sharded."""

from ml_collections import ConfigDict

from meshfit.configs.validation import complete


def get_config() -> ConfigDict:
    return complete({"strategy": {"name": "fsdp"}})
