"""The config: defaults, validation, and a preset for each strategy."""

from meshfit.configs.defaults import default_config
from meshfit.configs.files import load_config

__all__ = ["default_config", "load_config"]
