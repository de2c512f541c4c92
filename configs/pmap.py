"""Preset: like `jit`, but through `jax.pmap`."""

from ml_collections import ConfigDict

from meshfit.configs.validation import complete


def get_config() -> ConfigDict:
    return complete({"strategy": {"name": "pmap"}})
