"""Preset: every device holds the whole state, and the batch is split."""

from ml_collections import ConfigDict

from meshfit.configs.validation import complete


def get_config() -> ConfigDict:
    return complete({"strategy": {"name": "jit"}})
