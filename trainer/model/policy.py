"""What meshfit does around each module call, so that models need no edits.

NNX and Linen have their own ways to intercept a call. Both end up in `Policy.call`.
"""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx
from jax import ad_checkpoint

from meshfit.model import site as sites

T = TypeVar("T")

# The scope, in a trace, of a BatchNorm layer. It alone may take statistics of each microbatch.
BATCH_NORM = "meshfit_batch_norm"
_BATCH_NORMS = (nnx.BatchNorm, nn.BatchNorm)
# These overwrite the weights of the layer that they wrap, each time that they are called.
_REPARAMETERISING = (nnx.WeightNorm, nnx.SpectralNorm)
ALWAYS_INTERCEPTED = (*_BATCH_NORMS, *_REPARAMETERISING)
_MATMULS = (
    *(nnx.Linear, nnx.LinearGeneral, nnx.Conv, nnx.ConvTranspose, nnx.Einsum, nnx.LoRA),
    *(nn.Dense, nn.DenseGeneral, nn.Conv, nn.ConvTranspose, nn.ConvLocal, nn.Einsum),
    *(nnx.MultiHeadAttention, nn.MultiHeadDotProductAttention),
)


def _is_weights_matmul(primitive: Any, *args: Any, **params: Any) -> bool:
    # A matmul with batch axes is one of activations, such as attention's scores.
    is_layer = jax.checkpoint_policies.dots_with_no_batch_dims_saveable(primitive, *args, **params)
    return is_layer or primitive is jax.lax.conv_general_dilated_p


_BLOCK_INPUT = "block_input"


def _offloading(keeps_matmuls: bool, primitive: Any, *args: Any, **params: Any) -> Any:
    if primitive.name == "name" and params["name"] == _BLOCK_INPUT:
        return ad_checkpoint.Offloadable(src="device", dst="pinned_host")
    return keeps_matmuls and _is_weights_matmul(primitive, *args, **params)


active: contextvars.ContextVar["Policy | None"] = contextvars.ContextVar("policy", default=None)
# JAX would reuse the trace of a function that the user has jitted, and with it the policy and the
# modes of that time. It traces anew for each value of this.
trace_key = jax.make_user_context(None)


class Cutter(Protocol):
    """Cuts the model's calls into microbatches, when the loss is given the whole batch."""

    def call(self, function: Callable[..., T], arguments: Any, whole: Callable[[], T]) -> T:
        """`function(*arguments)`, a microbatch at a time. If that could be wrong, `whole()`."""

    def refuse_whole_statistics(self, layer: Any, x: jax.Array) -> None:
        """Hears of a BatchNorm layer that is about to measure `x` in a call that is not cut."""


@dataclasses.dataclass
class Findings:
    """What one trace of the user's code did."""

    # (class name, depth) for each call that was intercepted.
    calls: collections.Counter[tuple[str, int]] = dataclasses.field(
        default_factory=collections.Counter
    )
    rematerialised: set[str] = dataclasses.field(default_factory=set)
    # The layers whose own `dtype` kept them from bfloat16.
    wide_layers: dict[str, None] = dataclasses.field(default_factory=dict)
    # For each call of a Linen dropout layer in training mode, whether it was on.
    dropouts: list[bool] = dataclasses.field(default_factory=list)
    # Numbers the calls of Linen modules whose random counter cannot move.
    fixed_keys: Iterator[int] = dataclasses.field(default_factory=itertools.count)
    # The shapes of the modules' results that have the rows, and the query heads of `attention`.
    shapes: set[tuple[int, ...]] = dataclasses.field(default_factory=set)
    heads: set[int] = dataclasses.field(default_factory=set)
    # By mesh width, how many numbers the layers would send along it.
    handed: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    # Whether some call of `Experts` could not leave its routing on the model.
    lost_routing: bool = False
    # Whether a subclass of BatchNorm was called, which may take statistics in a way of its own.
    has_own_batch_norm: bool = False


@dataclasses.dataclass(frozen=True)
class Policy:
    """The settings for one trace of the user's code. `changed` varies them for a part of it."""

    bfloat16: bool = False
    # Hand float32 on from every layer, for models whose loops cannot change dtype midway.
    widen_layers: bool = False
    # The names of the classes to rematerialise.
    remat: frozenset[str] = frozenset()
    keeps_matmuls: bool = False
    # Whether their inputs wait for the backward pass in host memory.
    offloads: bool = False
    # How many rows the code sees, and whether activations that have them are asked to stay split.
    rows: int = 0
    pins_rows: bool = False
    # Intercept every module even with nothing to do, so that `findings.calls` is complete.
    lists_calls: bool = False
    cutter: Cutter | None = None
    # How many module calls this code is inside, and how often a `Stack` runs it.
    depth: int = 0
    repeats: int = 1
    # The paths of the model's modules, by id.
    paths: dict[int, str] = dataclasses.field(default_factory=dict)
    findings: Findings = dataclasses.field(default_factory=Findings)

    @property
    def touches_every_module(self) -> bool:
        return any((self.bfloat16, self.remat, self.pins_rows, self.lists_calls, self.cutter))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Around a new trace under this policy."""
        with _activated(self), nnx.use_eager_sharding(False), trace_key(object()):
            yield

    def wants_remat(self, module: Any, method: str) -> bool:
        names = self.remat.intersection(cls.__name__ for cls in type(module).__mro__)
        if method != "__call__" or not names:
            return False
        self.findings.rematerialised |= names
        return True

    @property
    def remat_policy(self) -> Callable[..., Any] | None:
        """What a rematerialised block keeps, and where, as `jax.checkpoint` takes it."""
        if self.offloads:
            return functools.partial(_offloading, self.keeps_matmuls)
        return _is_weights_matmul if self.keeps_matmuls else None

    def block_inputs(self, tree: Any) -> Any:
        """Marks the activations that a rematerialised block is given. Call it inside the block."""

        def one(array: jax.Array) -> jax.Array:
            is_activation = array.ndim > 1 and jnp.issubdtype(array.dtype, jnp.inexact)
            return ad_checkpoint.checkpoint_name(array, _BLOCK_INPUT) if is_activation else array

        return _map_arrays(one, tree) if self.offloads else tree

    def call(
        self, module: Any, method: str, run: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        attributes = self._attributes(module, method, args)
        if isinstance(module, nn.Module) and self.wants_remat(module, method):
            args, kwargs = self.block_inputs((args, kwargs))  # Linen's remat is around this call.
        if method == "__call__":
            self.findings.calls[type(module).__name__, self.depth] += 1
        with changed(depth=self.depth + 1), overridden(module, attributes):
            result = self._run(module, method, run, args, kwargs)
        # What leaves the model goes into the loss, whose softmax and sums need float32.
        if self.bfloat16 and (self.depth == 0 or (self.widen_layers and "dtype" in attributes)):
            result = _map_arrays(_widen, result)
        return self.pinned(result)

    def hand(self, width: str, arrays: Any) -> None:
        """Notes activations that would travel between devices if this width were above 1."""
        self.findings.handed[width] += self.repeats * sum(x.size for x in jax.tree.leaves(arrays))

    def pinned(self, tree: Any) -> Any:
        """Asks for the activations that have the batch's rows to stay split by them."""

        def one(array: jax.Array) -> jax.Array:
            if array.ndim < 2 or len(array) != self.rows:
                return array
            self.findings.shapes.add(array.shape)
            return sites.current.value.pin_rows(array) if self.pins_rows else array

        return _map_arrays(one, tree)

    def _run(
        self, module: Any, method: str, run: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        if method == "__call__" and isinstance(module, _BATCH_NORMS):
            self.findings.has_own_batch_norm |= type(module) not in _BATCH_NORMS
            if self.cutter and _measures(module, args, kwargs):
                self.cutter.refuse_whole_statistics(module, args[0] if args else kwargs["x"])
            synced = _synchronised(module, sites.current.value.axis_name)
            with overridden(module, synced), jax.named_scope(BATCH_NORM):
                return run(*args, **kwargs)
        if method == "__call__" and isinstance(module, _REPARAMETERISING):
            with _keeping_weights(module.layer_instance):
                return run(*args, **kwargs)
        return run(*args, **kwargs)

    def _attributes(self, module: Any, method: str, args: Any) -> dict[str, Any]:
        # Lookups stay float32: their gradient is a long sum, which bfloat16 cuts off at 256.
        is_attend = isinstance(module, nnx.Embed | nn.Embed) and method == "attend"
        if not (self.bfloat16 and (is_attend or isinstance(module, _MATMULS))):
            return {}
        inputs = [x.dtype for x in args if isinstance(x, jax.Array)]
        if any(jnp.issubdtype(d, jnp.complexfloating) for d in (module.param_dtype, *inputs)):
            return {}  # The cast would drop the imaginary part.
        if module.dtype is None or is_attend:
            return {"dtype": jnp.bfloat16}
        if jnp.dtype(module.dtype).itemsize > 2:
            path = "/".join(module.path) if isinstance(module, nn.Module) else ""
            self.findings.wide_layers[
                path or self.paths.get(id(module)) or type(module).__name__
            ] = None
        return {}


@contextlib.contextmanager
def _activated(policy: Policy | None) -> Iterator[None]:
    token = active.set(policy)
    try:
        yield
    finally:
        active.reset(token)


def changed(**settings: Any) -> contextlib.AbstractContextManager[None]:
    """Around code that runs under the active policy, if there is one, with other settings."""
    policy = active.get()
    return _activated(policy and dataclasses.replace(policy, **settings))


@contextlib.contextmanager
def _keeping_weights(layer: nnx.Module) -> Iterator[None]:
    weights = [(x, x.get_value()) for _, x in nnx.iter_graph(layer) if isinstance(x, nnx.Param)]
    yield
    for variable, value in weights:
        variable.set_value(value)


@contextlib.contextmanager
def overridden(module: Any, attributes: Mapping[str, Any]) -> Iterator[None]:
    """Sets attributes for one call, past the immutability of Linen modules."""
    own = vars(module)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


def _synchronised(layer: nnx.BatchNorm | nn.BatchNorm, axis_name: str | None) -> dict[str, Any]:
    """The attributes that make a BatchNorm average over the devices, and the user's own `vmap`."""
    named = layer.axis_name if isinstance(layer.axis_name, tuple | list) else [layer.axis_name]
    axes = [name for name in named if name != axis_name and _is_bound(name)]
    # Groups that are left over from the user's own pmap loop would be of other devices.
    groups = layer.axis_index_groups if axes else None
    if axis_name:
        axes.append(axis_name)
    return {"axis_name": tuple(axes) or None, "axis_index_groups": groups}


def _measures(
    layer: nnx.BatchNorm | nn.BatchNorm, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> bool:
    """Whether a call computes statistics from its input, as in training."""
    given = kwargs.get("use_running_average", args[1] if len(args) > 1 else None)
    return not (layer.use_running_average if given is None else given)


def _is_bound(axis_name: Hashable) -> bool:
    """False for None, and for a name left over from the user's own pmap loop."""
    try:
        return axis_name is not None and bool(jax.lax.axis_size(axis_name))
    except NameError:
        return False


def _widen(array: jax.Array) -> jax.Array:
    return array.astype(jnp.float32) if array.dtype == jnp.bfloat16 else array


def _map_arrays(function: Callable[[jax.Array], jax.Array], tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree, lambda x: isinstance(x, nnx.Pytree | nnx.Variable))
    mapped = [function(x) if isinstance(x, jax.Array) else x for x in leaves]
    unchanged = all(a is b for a, b in zip(leaves, mapped, strict=True))
    return tree if unchanged else jax.tree.unflatten(structure, mapped)
