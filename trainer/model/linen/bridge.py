"""Wraps a Linen module as an NNX module, which holds its variables, random keys and mode."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from flax import errors, nnx, traverse_util
from flax import linen as nn
from flax.core.scope import CollectionFilter, in_filter, union_filters
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.linen.module import InterceptorContext

from meshfit.errors import UsageError
from meshfit.model import lora, quantized_layers
from meshfit.model import policy as policies
from meshfit.model.linen import fixed_keys
from meshfit.model.policy import Args, Kwargs, Method
from meshfit.model.quantization import Quantized
from meshfit.model.spec import fold_in_name
from meshfit.trees import PyTree

Path = tuple[str, ...]
Keys = dict[str, jax.Array]  # A random key for each stream.
# The arguments and fields that tell a Linen module its mode, each with its value for training.
_LAYER_FLAGS = {"deterministic": False, "use_running_average": False}
_MODE_FLAGS = {"train": True, "training": True, "is_training": True, **_LAYER_FLAGS}


def from_linen(
    module: nn.Module, *example_inputs: PyTree, rngs: nnx.Rngs, **init_kwargs: Any
) -> nnx.Module:
    """Initialises a Linen module and returns it as an `nnx.Module`, for `make_model`.

    Call the result, or any method of `module` on it, with the inputs alone. It supplies the
    variables, the random keys, and an argument named `train`, `training`, `is_training`,
    `deterministic` or `use_running_average` if you leave it out.

    Args:
        module: An instance of a `flax.linen.Module`.
        *example_inputs, **init_kwargs: The arguments for `module.init`, after its key.
        rngs: The random streams that `make_model` was given.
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


@dataclass(eq=False)
class _Wrapped:
    """A Linen module, and what its calls have shown about it. To NNX, all this is static."""

    module: nn.Module
    streams: tuple[str, ...]
    # For each Linen variable's (collection, *path), its attribute path among the scopes.
    places: dict[Path, Path] = field(default_factory=dict)
    # The variables that it sows or perturbs. They are results, and are never given back to it.
    results: set[Path] = field(default_factory=set)
    # Further random streams that it draws from under a lifted transform.
    lifted_streams: set[str] = field(default_factory=set)
    # The dense layers that could take a LoRA adapter, and the settings of each that has one.
    matrices: dict[Path, lora.Matrix] = field(default_factory=dict)
    adapters: dict[Path, lora.Settings] = field(default_factory=dict)
    is_in_weight_norm: bool = False

    def is_result(self, path: Path) -> bool:
        return any(path[:i] in self.results for i in range(2, len(path) + 1))

    def with_adapter(self, layer: nn.Module, call: Method, is_eval: bool) -> Method:
        """The `call` of a layer, with its LoRA adapter if it has one. Notes the dense layers."""
        if isinstance(layer, nn.WeightNorm | nn.SpectralNorm):
            return policies.overridden(self, {"is_in_weight_norm": True})(call)
        if not isinstance(layer, nn.Dense | nn.DenseGeneral):
            return call
        is_plain = not (layer.dot_general_cls or getattr(layer, "batch_dims", ()))
        if layer.is_initializing() and is_plain and not self.is_in_weight_norm:
            axes = np.size(getattr(layer, "axis", -1)), np.size(layer.features)
            self.matrices[layer.path] = lora.Matrix(*axes)
        if layer.path not in self.adapters or not layer.has_variable("params", lora.DOWN):
            return call
        down: jax.Array = layer.get_variable("params", lora.DOWN)
        up: jax.Array = layer.get_variable("params", lora.UP)
        scale, rate = self.adapters[layer.path]

        def drop(x: jax.Array) -> jax.Array:
            is_kept = jax.random.bernoulli(layer.make_rng("dropout"), 1 - rate, x.shape)
            return is_kept * x / (1 - rate)

        return lora.adapted(layer, down, up, scale, drop if rate and not is_eval else None)(call)

    def watchers(self, module: nn.Module, streams: set[str] | None) -> dict[str, Method]:
        """Stand-ins for the three methods of `module` that Linen's interceptors do not see.

        `streams` is given under a lifted transform: the random streams that have a key.
        """

        def sow(col: str, name: str, *args: Any, **kwargs: Any) -> bool:
            self.results.add((col, *module.path, name))
            return type(module).sow(module, col, name, *args, **kwargs)

        def perturb(name: str, value: PyTree, collection: str = "perturbations") -> PyTree:
            self.results.add((collection, *module.path, name))
            return type(module).perturb(module, name, value, collection)

        def make_rng(name: str = "params") -> jax.Array:
            if streams is not None and name not in streams:
                self.lifted_streams.add(name)
                raise _MissingStreamError
            return type(module).make_rng(module, name)

        return {"sow": sow, "perturb": perturb, "make_rng": make_rng}


class _MissingStreamError(Exception):
    """Restarts a call with one more random stream. Linen would fall back on "params", which a
    lifted transform may not split, or not pass on."""


class Linen(_Scope):
    """What `from_linen` returns."""

    def __init__(self, module: nn.Module, args: Args, kwargs: Kwargs, rngs: nnx.Rngs) -> None:
        super().__init__()
        streams = tuple(sorted({"params", "dropout", *(name for name, _ in rngs.items())}))
        self._wrapped = _Wrapped(module, streams)
        self._rngs = nnx.Rngs(rngs.params())
        method = kwargs.pop("method", None) or "__call__"
        kwargs = _mode_arguments(module, method, args, training=False) | kwargs
        init: Method = functools.partial(module.init, method=method, **kwargs)
        variables = self._run(lambda keys: init(keys, *args), self._rngs(), {})
        for path, value in traverse_util.flatten_dict(variables).items():
            # A result that is one array keeps its place, which stored runs have.
            if not (self._wrapped.is_result(path) and isinstance(value, tuple)):
                self._add_variable(path, value)

    def _add_variable(self, path: Path, value: PyTree) -> None:
        collection, *parents, name = path
        scope: _Scope = self
        for parent in parents:
            if parent not in vars(scope):
                setattr(scope, parent, _Scope())
            scope = vars(scope)[parent]
        if name in vars(scope):
            name = f"{collection}_{name}"
        boxed = isinstance(value, nn.Partitioned)
        metadata: Kwargs = {"out_sharding": value.names} if boxed else {}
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
        method: str | Method = "__call__",
        rngs: jax.Array | nnx.Rngs | Keys | None = None,
        mutable: CollectionFilter = (),
        **kwargs: Any,
    ) -> PyTree:
        """Applies the module. As in Linen, `mutable` collections are returned beside the output."""
        wrapped, module = self._wrapped, self._wrapped.module
        held = {p: _at(self, at) for p, at in wrapped.places.items() if not wrapped.is_result(p)}
        given = {path: _held_value(variable) for path, variable in held.items()}
        stateful = {collection for collection, *_ in held} - {"params", OVERWRITE_WITH_GRADIENT}
        apply = functools.partial(
            (_in_eval_mode(module) if self.deterministic else module).apply,
            traverse_util.unflatten_dict(given),
            *args,
            method=method,
            **_mode_arguments(module, method, args, not self.deterministic) | kwargs,
        )
        key = self._key(rngs, (args, kwargs))
        own_keys = dict(rngs) if isinstance(rngs, Mapping) else {}

        def run(writable: CollectionFilter) -> PyTree:
            both = union_filters(mutable or (), writable)
            return self._run(lambda keys: apply(rngs=keys, mutable=both), key, own_keys)

        try:
            output, updates = run(() if all(self._modes()) else stateful)
        except errors.ModifyScopeVariableError:
            # The module writes in eval mode too, without asking whether it may. That is not kept.
            (output, updates), held = run(stateful), {}
        for path, value in traverse_util.flatten_dict(updates).items():
            if path in held and value is not given[path]:
                _store(held[path], path, value)
        wanted = {name: x for name, x in updates.items() if in_filter(mutable or (), name)}
        return (output, wanted) if mutable else output

    def _modes(self) -> tuple[bool, ...]:
        """For each scope, whether it is in eval mode."""
        return tuple(x.deterministic for _, x in nnx.iter_modules(self) if isinstance(x, _Scope))

    def _key(self, rngs: object, arguments: PyTree) -> jax.Array:
        if isinstance(rngs, jax.Array):
            return rngs
        stream = rngs if isinstance(rngs, nnx.Rngs) else self._rngs
        try:
            return stream()
        except errors.TraceContextError:
            policy = policies.active.get()
            call = next(policy.findings.fixed_keys) if policy else 0
            return fixed_keys.fixed_key(stream.default.key[...], call, arguments)

    def _run(self, function: Callable[[Keys], PyTree], key: jax.Array, own_keys: Keys) -> PyTree:
        """Calls `function(keys)`, which initialises or applies the module, under interception."""
        wrapped = self._wrapped
        while True:
            keys = {name: jax.random.fold_in(key, i) for i, name in enumerate(wrapped.streams)}
            keys |= {name: fold_in_name(key, name) for name in wrapped.lifted_streams}
            keys.update(own_keys)
            with (
                contextlib.suppress(_MissingStreamError),
                nn.intercept_methods(functools.partial(self._intercept, set(keys), [])),
                policies.trace_key((policies.trace_key.value, self._modes(), wrapped)),
            ):
                return function(keys)

    def _intercept(
        self,
        streams: set[str],
        roots: list[object],
        method: Method,
        args: Args,
        kwargs: Kwargs,
        context: InterceptorContext,
    ) -> PyTree:
        """A Linen interceptor. `roots` gains the root scopes that are not under a user's lift."""
        module, name = context.module, context.method_name
        if name in ("setup", "_rematerialised") or module.scope is None:
            return method(*args, **kwargs)
        if not roots:
            roots.append(root_scope(module))
        is_lifted = all(root_scope(module) is not root for root in roots)
        # A private method comes here too, and may draw or sow. But it is no call of a layer.
        policy = policies.active.get() if name == "__call__" or name[0] != "_" else None

        def call(layer: nn.Module, run: Method) -> PyTree:
            given, named, mode = args, kwargs, dict[str, bool]()
            if name == "__call__":
                is_eval = self._is_eval(layer)
                given, named, mode = _set_layer_mode(layer, args, kwargs, is_eval)
                run = _with_widening(layer, self._wrapped.with_adapter(layer, run, is_eval))
            watchers = self._wrapped.watchers(layer, streams if is_lifted else None)
            with policies.overridden(layer, watchers | mode):
                if policy:
                    return policy.call(layer, name, run, given, named)
                return run(*given, **named)

        def _rematerialised(copy: nn.Module) -> PyTree:
            if not is_lifted:  # Our own remat must not change which keys are drawn.
                roots.append(root_scope(copy))
            return call(copy, functools.partial(unbound_method(context), copy))

        if policy and policy.wants_remat(module, name):
            return nn.remat(_rematerialised, policy=policy.remat_policy)(module)
        return call(module, method)

    def _is_eval(self, module: nn.Module) -> bool:
        """A submodule's mode. One with no variables has that of its nearest parent with some."""
        scope: _Scope = self
        for name in module.path:
            if not isinstance(vars(scope).get(name), _Scope):
                break
            scope = vars(scope)[name]
        return scope.deterministic


def root_scope(module: nn.Module) -> object:
    """The root of a bound module's scope. Each lifted transform makes a new one."""
    assert module.scope
    return module.scope.root


def unbound_method(context: InterceptorContext) -> Method:
    """The intercepted method, to call on a copy of the module without being intercepted again."""
    return context.orig_method.func  # type: ignore[attr-defined]


def dense_layers(model: Linen) -> dict[Path, tuple[nnx.Variable, lora.Matrix]]:
    """The kernel and its axes, for each dense layer that can take a LoRA adapter."""
    return {
        path: (_at(model, place), matrix)
        for path, matrix in model._wrapped.matrices.items()
        if (place := model._wrapped.places.get(("params", *path, "kernel")))
    }


def add_adapter(
    model: Linen, path: Path, parameters: lora.Adapter, settings: lora.Settings
) -> None:
    """Gives the layer at `path` an adapter, which Linen's transforms treat as its own weights."""
    for name, parameter in parameters.items():
        setattr(_at(model, path), name, parameter)
        model._wrapped.places["params", *path, name] = (*path, name)
    model._wrapped.adapters[path] = settings


def _with_widening(layer: nn.Module, call: Method) -> Method:
    """The `call` of a layer, which widens its kernel for each pass if that is quantised."""
    is_dense = isinstance(layer, nn.Dense | nn.DenseGeneral)
    if not (is_dense and quantized_layers.has_flaxs_call(type(layer))):
        return call

    def widening(*args: Any, **kwargs: Any) -> PyTree:
        with quantized_layers.widening(layer, layer.get_variable("params", "kernel")):
            return call(*args, **kwargs)

    return widening


def _held_value(variable: nnx.Variable) -> PyTree:
    """A variable's value. A quantised kernel stays so, until its own layer asks for it."""
    held = variable.get_raw_value()
    return held if isinstance(held, Quantized) else variable.get_value()


def _at(model: Linen, path: Path) -> Any:
    return functools.reduce(getattr, path, model)


def _store(variable: nnx.Variable, path: Path, value: PyTree) -> None:
    try:
        variable.set_value(value)
    except errors.TraceContextError:
        raise UsageError(
            f"The Linen module wrote {'/'.join(path)} inside a JAX transform, from where it cannot "
            "be kept. Use Linen's own nn.scan or nn.vmap inside the module, or pass the model as "
            "an argument of nnx.scan, nnx.vmap or nnx.jit."
        ) from None


def _mode_arguments(module: nn.Module, method: str | Method, args: Args, training: bool) -> Kwargs:
    """The mode flags that `method` takes, unless `args` or a field of the module sets them."""
    function = getattr(type(module), method) if isinstance(method, str) else method
    names = list(inspect.signature(getattr(function, "__func__", function)).parameters)
    flags = (name for name in names[1 + len(args) :] if name in _MODE_FLAGS)
    return {name: _MODE_FLAGS[name] == training for name in flags if vars(module).get(name) is None}


def _in_eval_mode(module: nn.Module) -> nn.Module:
    """`module`, with any field that says it is training switched over."""
    fields: Kwargs = {n: not on for n, on in _MODE_FLAGS.items() if vars(module).get(n) is on}
    return module.clone(**fields) if fields else module


def _set_layer_mode(
    layer: nn.Module, args: Args, kwargs: Kwargs, is_eval: bool
) -> tuple[Args, Kwargs, dict[str, bool]]:
    """The arguments and attributes that fill in a Flax layer's mode, and enforce eval mode."""
    policy = policies.active.get()
    for flag in _LAYER_FLAGS:
        if flag in vars(layer) and type(layer).__module__.startswith("flax."):
            call = inspect.signature(type(layer).__call__).bind(layer, *args, **kwargs)
            passed, own = call.arguments.pop(flag, None), getattr(layer, flag)
            if policy and isinstance(layer, nn.Dropout) and layer.rate and not is_eval:
                policy.findings.dropouts.append(not (passed or own))
            if is_eval or (passed is None and own is None):
                return call.args[1:], call.kwargs, {flag: is_eval}
    return args, kwargs, {}
