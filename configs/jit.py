"""Preset: every device holds the whole state, and the batch is split."""

from ml_collections import ConfigDict

from meshfit.configs.defaults import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.strategy.name = "jit"
    return config
