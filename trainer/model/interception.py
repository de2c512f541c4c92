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
from meshfit.model.policy import Method, Policy, is_nnx_object
from meshfit.model.stacked import Stacked
from meshfit.trees import PyTree, path_of

_TRACED_TYPES = (jax.Array, nnx.Pytree, nnx.Variable)


@contextlib.contextmanager
def intercepted(model: nnx.Module, policy: Policy) -> Iterator[None]:
    """In the `with` block, the public methods of the model's modules go through `Policy.call`.

    The methods are replaced on their classes. A patch on the instance would not survive `nnx.scan`
    or `nnx.vmap`, and a subclass would show in `type(module)`.
    """
    if policy.observer:
        policy.observer.meet(model)
    modules = list(nnx.iter_modules(model))
    policy.paths.update((id(module), path_of(*keys)) for keys, module in modules)
    classes = {type(module) for _, module in modules}
    classes |= {module.block_class for _, module in modules if isinstance(module, Stacked)}
    with contextlib.ExitStack() as stack:
        for cls in filter(policy.intercepts, classes):
            for name in _public_methods(cls):
                stack.enter_context(patched(cls, name, functools.partial(_wrap, cls, name)))
        yield


def _public_methods(cls: type) -> list[str]:
    if issubclass(cls, nnx.List | nnx.Dict):
        return []
    names = {"__call__", *(name for name in dir(cls) if name[0] != "_")} - set(dir(nnx.Module))
    return [name for name in names if inspect.isfunction(inspect.getattr_static(cls, name, None))]


def _wrap(cls: type[Any], name: str) -> Method:
    def inherited(module: nnx.Module, *args: Any, **kwargs: Any) -> PyTree:
        return getattr(super(cls, module), name)(*args, **kwargs)

    method = vars(cls).get(name, inherited)

    @functools.wraps(getattr(cls, name))
    def call(module: nnx.Module, *args: Any, **kwargs: Any) -> PyTree:
        policy = policies.active.get()
        # A subclass that comes here through super() has been intercepted already.
        if policy is None or type(module) is not cls:
            return method(module, *args, **kwargs)
        if policy.offloads and is_closed_over(module):
            # The transform may be a derivative, and JAX cannot take a second one of an offload.
            with policies.changed(offloads=False):
                return call(module, *args, **kwargs)
        run = method
        if policy.wants_remat(module, name):
            run = rematerialised(method, policy.remat_policy, policy.block_inputs)
        bound = functools.partial(run, module)
        whole = functools.partial(policy.call, module, name, bound, args, kwargs)
        if policy.cutter is None:
            return whole()
        return policy.cutter.call(lambda m, a, k: call(m, *a, **k), (module, args, kwargs), whole)

    return call


def rematerialised(
    method: Method, keeps: Callable[..., Any] | None, mark: Method = lambda inputs: inputs
) -> Method:
    """`method` under activation checkpointing, with the policy `keeps`. `mark` maps its inputs."""

    def call(*args: Any, **kwargs: Any) -> PyTree:
        # Only arrays and Flax objects are traced: flags and strings must stay Python values.
        leaves, structure = jax.tree.flatten((args, kwargs), is_nnx_object)
        traced = {i: x for i, x in enumerate(leaves) if isinstance(x, _TRACED_TYPES)}

        def run(*values: PyTree) -> PyTree:
            given = dict(enumerate(leaves)) | dict(zip(traced, values, strict=True))
            args, kwargs = mark(jax.tree.unflatten(structure, given.values()))
            return method(*args, **kwargs)

        if is_closed_over(args[0]):  # `nnx.remat` would write its variables back, and fail.
            return jax.checkpoint(lambda: run(*traced.values()), policy=keeps)()
        return nnx.remat(run, policy=keeps)(*traced.values())

    return call


def is_closed_over(module: nnx.Pytree | nnx.Variable) -> bool:
    """Whether a JAX transform, such as a gradient penalty's `jax.grad`, has captured `module`.

    Flax has no way to ask, but it then refuses to assign a variable even its own value.
    """
    variables = (x for _, x in nnx.iter_graph(module) if isinstance(x, nnx.Variable))
    try:
        for variable in itertools.islice(variables, 1):
            variable.set_raw_value(variable.get_raw_value())
    except errors.TraceContextError:
        return True
    return False


def has_statistics(module: object) -> bool:
    """Whether a module, or one inside it, keeps batch statistics."""
    return isinstance(module, nnx.Module) and bool(nnx.state(module, nnx.BatchStat))
