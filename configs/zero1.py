"""Preset: the optimizer's state is sharded; parameters are whole."""

from ml_collections import ConfigDict

from meshfit.configs.defaults import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.strategy.name = "zero1"
    return config
