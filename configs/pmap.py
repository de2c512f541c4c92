"""Preset: like `jit`, but through `jax.pmap`."""

from ml_collections import ConfigDict

from meshfit.configs.defaults import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.strategy.name = "pmap"
    return config
