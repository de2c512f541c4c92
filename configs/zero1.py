"""Preset: the optimizer's state is sharded; parameters are whole."""

from ml_collections import ConfigDict

from meshfit.configs.validation import complete


def get_config() -> ConfigDict:
    return complete({"strategy": {"name": "zero1"}})
