"""Routes the method calls of NNX modules through the active `Policy`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from meshfit.model import policy as policies


def intercept(model: nnx.Module, policy: policies.Policy) -> None:
    """Changes the classes of `model`'s modules, so give it a copy that lasts for one trace."""
    for _, module in nnx.iter_modules(model):
        if policy.touches_every_module or isinstance(module, policies.BATCH_NORMS):
            cls: Any = type(module)
            object.__setattr__(module, "__class__", _intercepting(cls))


@functools.lru_cache(maxsize=1024)
def _intercepting(cls: type) -> type:
    """A subclass, not a patch on the instance, so that it survives `nnx.scan` and `nnx.vmap`."""
    if issubclass(cls, nnx.List | nnx.Dict):
        return cls
    methods = {
        name: _intercepted(name, method)
        for name in dir(cls)
        if (name == "__call__" or not name.startswith("_"))
        and name not in dir(nnx.Module)
        and inspect.isfunction(method := inspect.getattr_static(cls, name, None))
    }
    metaclass: Any = type(cls)
    return metaclass(cls.__name__, (cls,), {**methods, "__module__": cls.__module__})


def _intercepted(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(module: Any, *args: Any, **kwargs: Any) -> Any:
        policy = policies.active.get()
        if policy is None:
            return method(module, *args, **kwargs)
        run = _rematerialised(method, policy) if policy.wants_remat(module, name) else method
        return policy.call(module, name, lambda: run(module, *args, **kwargs))

    return call


def _rematerialised(method: Callable[..., Any], policy: policies.Policy) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        # Only arrays and Flax objects are traced: flags and strings must stay Python values.
        flax_types = (nnx.Pytree, nnx.Variable)
        leaves, structure = jax.tree.flatten((args, kwargs), lambda x: isinstance(x, flax_types))
        traced = {i: x for i, x in enumerate(leaves) if isinstance(x, (jax.Array, *flax_types))}

        def run(*values: Any) -> Any:
            given = dict(zip(traced, values, strict=True))
            args, kwargs = jax.tree.unflatten(
                structure, [given.get(i, x) for i, x in enumerate(leaves)]
            )
            return method(*args, **kwargs)

        return nnx.remat(run, policy=policy.remat_policy)(*traced.values())

    return call
