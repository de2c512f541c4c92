"""Linen modules as NNX modules."""

import contextlib
import dataclasses
import functools
import inspect
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import errors, nnx, traverse_util
from flax import linen as nn
from flax.core.scope import in_filter, union_filters
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT

from meshfit.errors import UsageError
from meshfit.model import lora
from meshfit.model import policy as policies
from meshfit.model.linen import fixed_keys, flax_layers
from meshfit.model.linen.flax_layers import DenseLayers, Path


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
    # Those that the module sows or perturbs. They are results, and are never given back to it.
    results: set[tuple[str, ...]] = dataclasses.field(default_factory=set)
    # Further streams that it draws from under a lifted transform, found as it does.
    lifted_streams: set[str] = dataclasses.field(default_factory=set)
    dense: DenseLayers = dataclasses.field(default_factory=DenseLayers)

    def is_result(self, path: tuple[str, ...]) -> bool:
        return any(path[:i] in self.results for i in range(2, len(path) + 1))


class _MissingStreamError(Exception):
    """Linen would fall back on "params", which a lifted transform may not split, or not pass."""


class Linen(_Scope):
    def __init__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], rngs: nnx.Rngs
    ) -> None:
        super().__init__()
        streams = tuple(sorted({"params", "dropout", *(name for name, _ in rngs.items())}))
        self._wrapped = _Wrapped(module, streams, {})
        self._rngs = nnx.Rngs(rngs.params())
        method = kwargs.pop("method", None) or "__call__"
        kwargs = flax_layers.with_mode(module, method, args, kwargs, training=False)
        init: Any = functools.partial(module.init, method=method, **kwargs)
        variables = self._run(lambda keys: init(keys, *args), self._rngs(), {})
        for path, value in traverse_util.flatten_dict(variables).items():
            # A result that is one array keeps its place, which stored runs have.
            if not (self._wrapped.is_result(path) and isinstance(value, tuple)):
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
        places = {path: x for path, x in places.items() if not self._wrapped.is_result(path)}
        held: dict[Any, Any] = {
            path: functools.reduce(getattr, place, self) for path, place in places.items()
        }
        given = {path: variable.get_value() for path, variable in held.items()}
        stateful = {path[0] for path in places} - {"params", OVERWRITE_WITH_GRADIENT}
        is_training = not all(scope.deterministic for _, scope in self._scopes())
        apply = functools.partial(
            (flax_layers.in_eval_mode(module) if self.deterministic else module).apply,
            traverse_util.unflatten_dict(given),
            *args,
            method=method,
            **flax_layers.with_mode(module, method, args, kwargs, not self.deterministic),
        )
        own = dict(rngs) if isinstance(rngs, Mapping) else {}
        key = self._key(rngs, (args, kwargs))

        def run(state: Any) -> Any:
            both = union_filters(mutable or (), state)
            return self._run(lambda keys: apply(rngs=keys, mutable=both), key, own)

        try:
            output, updates = run(stateful if is_training else ())
        except errors.ModifyScopeVariableError:
            # It writes in eval mode too, without asking whether it may. That is not kept.
            (output, updates), held = run(stateful), {}
        for path, value in traverse_util.flatten_dict(updates).items():
            if path in held and value is not given[path]:
                _store(held[path], path, value)
        return (
            (output, {k: v for k, v in updates.items() if in_filter(mutable, k)})
            if mutable
            else output
        )

    def _scopes(self) -> list[tuple[Any, Any]]:
        return [(keys, x) for keys, x in nnx.iter_modules(self) if isinstance(x, _Scope)]

    def _key(self, rngs: Any, arguments: Any) -> jax.Array:
        if isinstance(rngs, jax.Array):
            return rngs
        stream = rngs if isinstance(rngs, nnx.Rngs) else self._rngs
        try:
            return stream()
        except errors.TraceContextError:
            policy = policies.active.get()
            call = next(policy.findings.fixed_keys) if policy else 0
            return fixed_keys.fixed_key(stream.default.key[...], call, arguments)

    def _run(self, function: Callable[[Any], Any], key: jax.Array, own: dict[str, Any]) -> Any:
        """Calls `function(keys)`, which initialises or applies the module."""
        wrapped, fold = self._wrapped, functools.partial(jax.random.fold_in, key)
        modes = tuple(scope.deterministic for _, scope in self._scopes())
        while True:
            keys = {name: fold(i) for i, name in enumerate(wrapped.streams)}
            keys |= {name: fold(zlib.crc32(name.encode()) >> 1) for name in wrapped.lifted_streams}
            intercept = functools.partial(self._intercept, {*keys, *own}, [])
            with (
                contextlib.suppress(_MissingStreamError),
                nn.intercept_methods(intercept),
                policies.trace_key((policies.trace_key.value, modes, wrapped)),
            ):
                return function(keys | own)

    def _intercept(
        self, streams: set[str], roots: list[Any], method: Any, args: Any, kwargs: Any, context: Any
    ) -> Any:
        module, name = context.module, context.method_name
        if name in ("setup", "_rematerialised") or module.scope is None:
            return method(*args, **kwargs)
        if not roots:
            roots.append(module.scope.root)
        # A lifted function may be private, and draw or sow. But it is no call of a layer.
        is_public = name == "__call__" or not name.startswith("_")
        policy = policies.active.get() if is_public else None

        def is_outermost(target: Any) -> bool:
            return any(target.scope.root is root for root in roots)

        def call(target: nn.Module, run: Callable[..., Any]) -> Any:
            is_lifted = not is_outermost(target)
            attributes = self._watchers(target, streams if is_lifted else None)
            given, named = args, kwargs
            if name == "__call__":
                given, named, modes = flax_layers.for_layer(
                    target, args, kwargs, self._is_in_eval_mode(target)
                )
                attributes |= modes
                run = self._wrapped.dense.around(target, run)
            with policies.overridden(target, attributes):
                return (
                    policy.call(target, name, run, given, named) if policy else run(*given, **named)
                )

        if not (policy and policy.wants_remat(module, name)):
            return call(module, method)

        # The very function that was called: `module(...)` would go through its decorators again.
        def _rematerialised(copy: Any) -> Any:
            if is_outermost(module):  # `remat` must not change which keys are drawn.
                roots.append(copy.scope.root)
            return call(copy, functools.partial(context.orig_method.func, copy))

        return nn.remat(_rematerialised, policy=policy.remat_policy)(module)

    def _watchers(self, module: nn.Module, streams: set[str] | None) -> dict[str, Any]:
        """Stand-ins for the methods of `module` that Linen's interceptors are not told of."""
        wrapped, cls = self._wrapped, type(module)

        def sow(col: str, name: str, *args: Any, **kwargs: Any) -> Any:
            wrapped.results.add((col, *module.path, name))
            return cls.sow(module, col, name, *args, **kwargs)

        def perturb(name: str, value: Any, collection: str = "perturbations") -> Any:
            wrapped.results.add((collection, *module.path, name))
            return cls.perturb(module, name, value, collection)

        def make_rng(name: str = "params") -> Any:
            if streams is not None and name not in streams:
                wrapped.lifted_streams.add(name)
                raise _MissingStreamError
            return cls.make_rng(module, name)

        return {"sow": sow, "perturb": perturb, "make_rng": make_rng}

    def _is_in_eval_mode(self, module: nn.Module) -> bool:
        """A submodule with no variables goes by the nearest above it that has some."""
        scope: Any = self
        for name in module.path:
            if not isinstance(vars(scope).get(name), _Scope):
                break
            scope = vars(scope)[name]
        return scope.deterministic


def dense_layers(model: Linen) -> dict[Path, tuple[nnx.Variable, lora.Matrix]]:
    """The kernel of each linear layer."""
    root: Any = model
    return {
        path: (functools.reduce(getattr, place, root), matrix)
        for path, matrix in model._wrapped.dense.matrices.items()
        if (place := model._wrapped.places.get(("params", *path, "kernel")))
    }


def add_adapter(model: Linen, path: Path, parameters: dict[str, Any], scale: float) -> None:
    """Linen's transforms slice and pass on these parameters as they do the layer's own."""
    for name, parameter in parameters.items():
        setattr(functools.reduce(getattr, path, model), name, parameter)
        model._wrapped.places["params", *path, name] = (*path, name)
    model._wrapped.dense.scales[path] = scale


def _store(variable: nnx.Variable, path: tuple[str, ...], value: Any) -> None:
    try:
        variable.set_value(value)
    except errors.TraceContextError:
        raise UsageError(
            f"The Linen module wrote {'/'.join(path)} inside a JAX transform, from where it cannot "
            "be kept. Use Linen's own nn.scan or nn.vmap inside the module, or pass the model as "
            "an argument of nnx.scan, nnx.vmap or nnx.jit."
        ) from None
