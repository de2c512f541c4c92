"""Keeps JAX's compilation cache from hanging a job of several CPU processes."""

import jax
from jax.experimental.compilation_cache import compilation_cache

from meshfit.cluster import hosts
from meshfit.console import notice


def turn_off_if_unsafe() -> None:
    """Turns the cache off for several CPU processes, where only process 0 gets hits. From jax
    0.12.1, a cached program's collectives never meet those of a newly compiled one."""
    settings = jax.config.values
    if (
        settings["jax_enable_compilation_cache"]
        and settings["jax_compilation_cache_dir"]
        and jax.__version_info__ >= (0, 12, 1)
        and hosts.count() > 1
        and jax.default_backend() == "cpu"
    ):
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()  # JAX reads the setting once, at its first compile.
        notice("JAX's compilation cache is now off: it can hang a job of several CPU processes.")
