"""Tells which module of the model each intercepted call belongs to."""

import abc
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx

from meshfit import trees
from meshfit.model.policy import Method, Module, map_arrays
from meshfit.trees import PyTree

# An attribute, since Flax's transforms copy a module, and a copy cannot be known by its id.
_PATH = "_meshfit_path"


class ModuleObserver(abc.ABC):
    """A `policy.Observer` that knows each module's path in the model."""

    def __init__(self) -> None:
        self._owner = ""  # The innermost NNX module that is running. Linen's paths start there.

    def meet(self, model: nnx.Module) -> None:
        for keys, module in list(nnx.iter_modules(model)):
            if not isinstance(module, nnx.List | nnx.Dict):
                setattr(module, _PATH, trees.path_of(*keys))

    def call(
        self, module: Module, method: str, run: Method, /, *args: Any, **kwargs: Any
    ) -> PyTree:
        outer = self._owner
        if isinstance(module, nn.Module):
            if not module.path:  # It is the call of its NNX wrapper again.
                return run(*args, **kwargs)
            path = trees.path_of(outer, *module.path)
        else:
            path = self._owner = vars(module).get(_PATH, outer)
        try:
            return self.observe(module, path, method, lambda: run(*args, **kwargs), (args, kwargs))
        finally:
            self._owner = outer

    @abc.abstractmethod
    def observe(
        self, module: Module, path: str, method: str, run: Callable[[], PyTree], inputs: PyTree
    ) -> PyTree:
        """Returns `run()`, which calls a method of the module at `path` with `inputs`."""


def map_floats(function: Callable[[jax.Array], jax.Array], tree: PyTree) -> PyTree:
    """Maps the arrays of `tree` that are floats of 16 bits or more, and are in no module."""

    def one(x: jax.Array) -> jax.Array:
        is_float = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize > 1
        return function(x) if is_float and x.size else x

    return map_arrays(one, tree)
