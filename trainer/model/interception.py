"""Routes the method calls of NNX modules through the active `Policy`."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from flax import errors, nnx

from meshfit.model import policy as policies
from meshfit.model.patches import patched
from meshfit.model.stacked import Stacked


@contextlib.contextmanager
def intercepted(model: nnx.Module, policy: policies.Policy) -> Iterator[None]:
    """Around a trace in which the calls of the model's modules go through the active policy.

    The methods are replaced on their classes. A patch on the instance would not survive `nnx.scan`
    or `nnx.vmap`, and a subclass would show in `type(module)`.
    """
    modules = list(nnx.iter_modules(model))
    policy.paths.update((id(module), "/".join(map(str, keys))) for keys, module in modules)
    classes = {type(module) for _, module in modules}
    classes |= {module.block_class for _, module in modules if isinstance(module, Stacked)}
    with contextlib.ExitStack() as stack:
        for cls in classes:
            if policy.touches_every_module or issubclass(cls, policies.ALWAYS_INTERCEPTED):
                for name in _methods(cls):
                    stack.enter_context(patched(cls, name, functools.partial(_wrap, cls, name)))
        yield


def _methods(cls: type) -> list[str]:
    if issubclass(cls, nnx.List | nnx.Dict):
        return []
    return [
        name
        for name in {"__call__", *(n for n in dir(cls) if n[0] != "_")} - set(dir(nnx.Module))
        if inspect.isfunction(inspect.getattr_static(cls, name, None))
    ]


def _wrap(cls: Any, name: str) -> Callable[..., Any]:
    def inherited(module: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(cls, module), name)(*args, **kwargs)

    method = vars(cls).get(name, inherited)

    @functools.wraps(getattr(cls, name))
    def call(module: Any, *args: Any, **kwargs: Any) -> Any:
        policy = policies.active.get()
        # A subclass that comes here through super() has been intercepted already.
        if policy is None or type(module) is not cls:
            return method(module, *args, **kwargs)
        run = _rematerialised(method, policy) if policy.wants_remat(module, name) else method
        whole = functools.partial(
            policy.call, module, name, functools.partial(run, module), args, kwargs
        )
        if policy.cutter is None:
            return whole()
        return policy.cutter.call(lambda m, a, k: call(m, *a, **k), (module, args, kwargs), whole)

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
            args, kwargs = policy.block_inputs((args, kwargs))
            return method(*args, **kwargs)

        if is_closed_over(args[0]):  # Flax would write its variables back, and may not.
            return jax.checkpoint(lambda: run(*traced.values()), policy=policy.remat_policy)()
        return nnx.remat(run, policy=policy.remat_policy)(*traced.values())

    return call


def is_closed_over(module: nnx.Pytree | nnx.Variable) -> bool:
    """Whether it is called from inside one of JAX's own transforms, as in a gradient penalty."""
    variables = (x for _, x in nnx.iter_graph(module) if isinstance(x, nnx.Variable))
    try:
        for variable in itertools.islice(variables, 1):
            variable.set_raw_value(variable.get_raw_value())
    except errors.TraceContextError:
        return True
    return False


def has_statistics(module: Any) -> bool:
    """Whether a module, or one inside it, keeps batch statistics."""
    return isinstance(module, nnx.Module) and bool(nnx.state(module, nnx.BatchStat))
