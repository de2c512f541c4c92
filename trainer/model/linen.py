"""Linen modules as NNX modules."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import errors, nnx, traverse_util
from flax import linen as nn

from meshfit.configs.errors import UsageError
from meshfit.model import policy as policies

# Arguments that tell a Linen module its mode, and the value that means "training".
_LAYER_FLAGS = ("deterministic", "use_running_average")
_MODE_FLAGS = dict.fromkeys(("train", "training", "is_training"), True) | dict.fromkeys(
    _LAYER_FLAGS, False
)


def from_linen(
    module: nn.Module, *example_inputs: Any, rngs: nnx.Rngs, **init_kwargs: Any
) -> nnx.Module:
    """Initialises a Linen module and returns it as an `nnx.Module`, for `make_model`.

    Call the result, or any method of `module` on it, with the inputs alone. Variables, random
    keys and mutable collections are seen to. So is an argument named `train`, `training`,
    `is_training`, `deterministic` or `use_running_average`, if you leave it out.
    """
    if not isinstance(module, nn.Module):
        raise UsageError(
            f"from_linen got {module!r}. Give it an instance of a flax.linen.Module, as in "
            "from_linen(MyModel(), example_input, rngs=rngs)."
        )
    return Linen(module, example_inputs, init_kwargs, rngs)


class _Scope(nnx.Module):
    """Holds the variables of one Linen submodule, and its mode."""

    def __init__(self) -> None:
        self.deterministic = False


@dataclasses.dataclass(eq=False)
class _Wrapped:
    module: nn.Module
    streams: tuple[str, ...]
    # Where each (collection, *path) is kept among the scopes.
    places: dict[tuple[str, ...], tuple[str, ...]]


class Linen(_Scope):
    def __init__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], rngs: nnx.Rngs
    ) -> None:
        super().__init__()
        streams = tuple(sorted({"params", "dropout", *(name for name, _ in rngs.items())}))
        self._wrapped = _Wrapped(module, streams, {})
        self._rngs = nnx.Rngs(rngs.params())
        method = kwargs.pop("method", None) or "__call__"
        kwargs = _with_mode(module, method, args, kwargs, training=False)
        with nn.intercept_methods(self._intercept):
            variables = module.init(self._keys(None), *args, method=method, **kwargs)
        for path, value in traverse_util.flatten_dict(variables).items():
            if not isinstance(value, tuple):  # A tuple was sown.
                self._keep(path, value)

    def _keep(self, path: tuple[str, ...], value: Any) -> None:
        collection, *parents, name = path
        scope: Any = self
        for parent in parents:
            if parent not in vars(scope):
                setattr(scope, parent, _Scope())
            scope = vars(scope)[parent]
        if name in vars(scope):
            name = f"{collection}_{name}"
        boxed = isinstance(value, nn.Partitioned)
        metadata: dict[str, Any] = {"out_sharding": value.names} if boxed else {}
        kind = nnx.variable_type_from_name(collection, allow_register=True)
        with nnx.use_eager_sharding(False):
            setattr(scope, name, kind(value.value if boxed else value, **metadata))
        self._wrapped.places[path] = (*parents, name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "_wrapped" not in vars(self):
            raise AttributeError(name)
        value = getattr(self._wrapped.module, name)
        return functools.partial(self, method=name) if inspect.ismethod(value) else value

    def __call__(
        self,
        *args: Any,
        method: Any = "__call__",
        rngs: Any = None,
        mutable: Any = (),
        **kwargs: Any,
    ) -> Any:
        """As in Linen, naming `mutable` collections returns them beside the output."""
        module, places = self._wrapped.module, self._wrapped.places
        held = {path: functools.reduce(getattr, place, self) for path, place in places.items()}
        given = {path: variable.get_value() for path, variable in held.items()}
        asked = {mutable} if isinstance(mutable, str) else set(mutable or ())
        stateful = set() if self.deterministic else {path[0] for path in places} - {"params"}
        kwargs = _with_mode(module, method, args, kwargs, not self.deterministic)
        with nn.intercept_methods(self._intercept):
            output, updates = module.apply(
                traverse_util.unflatten_dict(given),
                *args,
                method=method,
                rngs=self._keys(rngs),
                mutable=sorted(asked | stateful),
                **kwargs,
            )
        for path, value in traverse_util.flatten_dict(updates).items():
            if path in held and value is not given[path]:
                held[path].set_value(value)
        return (output, {k: v for k, v in updates.items() if k in asked}) if asked else output

    def _keys(self, rngs: Any) -> dict[str, jax.Array]:
        try:
            key = (rngs if isinstance(rngs, nnx.Rngs) else self._rngs)()
        except errors.TraceContextError:
            # Closed over by the caller's own jax.jit or vmap, where the counter cannot move.
            key = self._rngs.default.key[...]
        keys = {name: jax.random.fold_in(key, i) for i, name in enumerate(self._wrapped.streams)}
        return keys | dict(rngs) if isinstance(rngs, Mapping) else keys

    def _intercept(self, method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module, name = context.module, context.method_name
        if name == "setup" or name.startswith("_") != (name == "__call__") or module.scope is None:
            return method(*args, **kwargs)
        policy = policies.active.get()
        if policy and policy.wants_remat(module, name) and not vars(module).get("_in_remat"):
            return _rematerialise(module, args, kwargs, policy)
        attributes: dict[str, bool] = {}
        if name == "__call__":
            args, kwargs, attributes = self._set_layer_mode(module, args, kwargs)
        with policies.overridden(module, attributes):
            run = functools.partial(method, *args, **kwargs)
            return policy.call(module, name, run) if policy else run()

    def _set_layer_mode(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
        """Fills in a layer's mode where the model gave none, and enforces eval mode."""
        scope: Any = self
        for name in module.path:
            if not isinstance(vars(scope).get(name), _Scope):
                break
            scope = vars(scope)[name]
        for flag in _LAYER_FLAGS:
            if flag in vars(module) and type(module).__module__.startswith("flax."):
                call = inspect.signature(type(module).__call__).bind(module, *args, **kwargs)
                unset = call.arguments.get(flag) is None and getattr(module, flag) is None
                if unset or scope.deterministic:
                    call.arguments.pop(flag, None)
                    return call.args[1:], call.kwargs, {flag: scope.deterministic}
        return args, kwargs, {}


def _with_mode(
    module: nn.Module, method: Any, args: Any, kwargs: dict[str, Any], training: bool
) -> dict[str, Any]:
    function = getattr(type(module), method) if isinstance(method, str) else method
    names = list(inspect.signature(getattr(function, "__func__", function)).parameters)
    left_out = [n for n in names[1 + len(args) :] if n in _MODE_FLAGS and n not in vars(module)]
    return {name: _MODE_FLAGS[name] == training for name in left_out} | kwargs


def _rematerialise(module: nn.Module, args: Any, kwargs: Any, policy: policies.Policy) -> Any:
    def run(copy: Any) -> Any:
        vars(copy)["_in_remat"] = True
        return copy(*args, **kwargs)

    return nn.remat(run, policy=policy.remat_policy)(module)
