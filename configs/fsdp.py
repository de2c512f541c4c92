"""Preset: parameters, gradients and the optimizer's state are sharded."""

from ml_collections import ConfigDict

from meshfit.configs.defaults import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.strategy.name = "fsdp"
    return config
