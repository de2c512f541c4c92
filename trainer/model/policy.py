"""What meshfit does around each module call, so that models need no edits.

That is: mixed precision, activation checkpointing, synchronised BatchNorm, and keeping activations
sharded. NNX and Linen each have their own way to intercept a call. Both end in `Policy.call`.
"""

import collections
import contextlib
import contextvars
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx
from jax import ad_checkpoint
from jax.extend.core import Primitive

from meshfit.model import site as sites
from meshfit.model.patches import set_to
from meshfit.model.stacked import Stacked
from meshfit.trees import PyTree

T = TypeVar("T")
Module: TypeAlias = nnx.Module | nn.Module
Method: TypeAlias = Callable[..., PyTree]
Args: TypeAlias = tuple[Any, ...]
Kwargs: TypeAlias = dict[str, Any]

# The named scope of a BatchNorm layer, which alone may take statistics of each microbatch.
BATCH_NORM = "meshfit_batch_norm"
# Begins the named scope of each call in `Findings.calls`, and is followed by its class and depth.
CALL = "meshfit_call"
_BLOCK_INPUT = "block_input"
_BATCH_NORMS = (nnx.BatchNorm, nn.BatchNorm)
# These overwrite the weights of the layer that they wrap, each time that they are called.
_REPARAMETERISING = (nnx.WeightNorm, nnx.SpectralNorm)
_MATMULS = (
    *(nnx.Linear, nnx.LinearGeneral, nnx.Conv, nnx.ConvTranspose, nnx.Einsum, nnx.LoRA),
    *(nn.Dense, nn.DenseGeneral, nn.Conv, nn.ConvTranspose, nn.ConvLocal, nn.Einsum),
    *(nnx.MultiHeadAttention, nn.MultiHeadDotProductAttention),
    nn.OptimizedLSTMCell,  # The other recurrent cells are made of the layers above.
)

active = contextvars.ContextVar["Policy | None"]("policy", default=None)
# JAX would reuse the trace of a function that the user has jitted, and with it the policy and the
# modes of that time. It traces anew for each value of this.
trace_key = jax.make_user_context(None)


class Cutter(Protocol):
    """Cuts the model's calls into microbatches on the exact path. `analysis/cutting.py` has it."""

    def call(self, function: Callable[..., T], arguments: PyTree, whole: Callable[[], T]) -> T:
        """`function(*arguments)`, a microbatch at a time. If that could be wrong, `whole()`."""

    def refuse_whole_statistics(self, layer: Module, x: jax.Array) -> None:
        """Raises if a BatchNorm `layer` would measure the whole batch in `x`, not a microbatch."""


class Observer(Protocol):
    """Sees every call of a module. `debugging/observing.py` has it."""

    def meet(self, model: nnx.Module) -> None:
        """Is shown the model, before its first call."""

    def call(
        self, module: Module, method: str, run: Method, /, *args: Any, **kwargs: Any
    ) -> PyTree:
        """Returns `run(*args, **kwargs)`, the named method of `module`."""


class AttentionCall(NamedTuple):
    """What one call of `layers.attention` asks of a kernel."""

    rows: int
    queries: int
    keys: int
    heads: int  # Of the queries.
    depth: int
    dtype: np.dtype
    has_segments: bool
    causal: bool
    window: int | None
    scale: float


@dataclass
class Findings:
    """What one trace of the user's code did."""

    # The intercepted calls, counted by (class name, nesting depth).
    calls: collections.Counter[tuple[str, int]] = field(default_factory=collections.Counter)
    passes: int = 0  # How many of them were of the model itself.
    rematerialised: set[str] = field(default_factory=set)
    # The layers whose own `dtype` kept them from mixed precision.
    wide_layers: dict[str, None] = field(default_factory=dict)
    # For each call of a Linen dropout layer in training mode, whether it was on.
    dropouts: list[bool] = field(default_factory=list)
    # Numbers the calls of Linen modules that need a key from `linen/fixed_keys.py`.
    fixed_keys: Iterator[int] = field(default_factory=itertools.count)
    # The shapes of the modules' results that have the batch's rows.
    shapes: set[tuple[int, ...]] = field(default_factory=set)
    attention: set[AttentionCall] = field(default_factory=set)
    # By width, such as "sequence": how many elements of activations would travel along it.
    handed: collections.Counter[str] = field(default_factory=collections.Counter)
    # Whether some call of `Experts` could not leave its routing on the model.
    lost_routing: bool = False
    # Whether a subclass of BatchNorm was called, which may take statistics in a way of its own.
    has_own_batch_norm: bool = False
    # Whether a BatchNorm measured its input, and did not use its running averages.
    measures_batches: bool = False


@dataclass(frozen=True)
class Policy:
    """The settings for one trace of the user's code. `changed` varies them for an inner call."""

    half: np.dtype | None = None  # The 16-bit dtype that layers compute in, under mixed precision.
    # Every layer returns float32, for models whose loops cannot change dtype midway.
    widen_layers: bool = False
    # Activation checkpointing: the names of the block classes, whether the blocks keep their
    # matmuls' results, and whether their inputs wait for the backward pass in host memory.
    remat: frozenset[str] = frozenset()
    keeps_matmuls: bool = False
    offloads: bool = False
    # How many rows the code sees, and whether activations that have them are asked to stay split.
    rows: int = 0
    pins_rows: bool = False
    # Intercept every module even with nothing to do, so that `findings.calls` is complete.
    lists_calls: bool = False
    cutter: Cutter | None = None
    observer: Observer | None = None
    # How many module calls this code is inside, and how often a `Stack` runs it.
    depth: int = 0
    repeats: int = 1
    paths: dict[int, str] = field(default_factory=dict)  # Of the model's modules, by id.
    findings: Findings = field(default_factory=Findings)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Makes this the active policy, for a new trace in the `with` block."""
        with set_to(active, self), nnx.use_eager_sharding(False), trace_key(object()):
            yield

    def intercepts(self, cls: type) -> bool:
        """Whether there is anything to do around the calls of a module class."""
        settings = self.half is not None, self.remat, self.pins_rows, self.lists_calls, self.cutter
        is_special = issubclass(cls, (*_BATCH_NORMS, *_REPARAMETERISING))
        return any(settings) or self.observer is not None or is_special

    def wants_remat(self, module: Module, method: str) -> bool:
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

    def block_inputs(self, tree: PyTree) -> PyTree:
        """Marks a rematerialised block's inputs for offloading. Call it inside the block."""

        def one(array: jax.Array) -> jax.Array:
            is_activation = array.ndim > 1 and jnp.issubdtype(array.dtype, jnp.inexact)
            return ad_checkpoint.checkpoint_name(array, _BLOCK_INPUT) if is_activation else array

        return map_arrays(one, tree) if self.offloads else tree

    def call(self, module: Module, method: str, run: Method, args: Args, kwargs: Kwargs) -> PyTree:
        """Returns `run(*args, **kwargs)`, the named method of `module`, under this policy."""
        dtype = {"dtype": self.half} if self._uses_half(module, method, args) else {}
        if isinstance(module, nn.Module) and self.wants_remat(module, method):
            args, kwargs = self.block_inputs((args, kwargs))  # Linen's remat is around this call.
        if method == "__call__":
            if self.lists_calls and not isinstance(module, Stacked):  # Its block is listed.
                run = functools.partial(self._listed, module, run)
            if isinstance(module, _BATCH_NORMS):
                run = functools.partial(self._batch_norm, module, run)
            elif isinstance(module, _REPARAMETERISING):
                run = _keeping_weights(module.layer_instance)(run)
        if self.observer:
            run = functools.partial(self.observer.call, module, method, run)
        with changed(depth=self.depth + 1), overridden(module, dtype):
            result = run(*args, **kwargs)
        # What leaves the model goes into the loss, whose softmax and sums need float32.
        if self.half is not None and (self.depth == 0 or (self.widen_layers and dtype)):
            result = map_arrays(self._widened, result)
        return self.pinned(result)

    def _listed(self, module: Module, run: Method, /, *args: Any, **kwargs: Any) -> PyTree:
        """Counts a call, and names it in the trace, which shows whether a scan repeats it."""
        name = type(module).__name__
        self.findings.calls[name, self.depth] += 1
        self.findings.passes += self.paths.get(id(module)) == ""
        with jax.named_scope(f"{CALL}:{name}:{self.depth}"):
            return run(*args, **kwargs)

    def _widened(self, array: jax.Array) -> jax.Array:
        return array.astype(jnp.float32) if array.dtype == self.half else array

    def note_traffic(self, width: str, arrays: PyTree) -> None:
        """Counts activations that would travel between devices if `width` were above 1."""
        self.findings.handed[width] += self.repeats * sum(x.size for x in jax.tree.leaves(arrays))

    def pinned(self, tree: PyTree) -> PyTree:
        """Asks for the activations that have the batch's rows to stay split by them."""

        def one(array: jax.Array) -> jax.Array:
            if array.ndim < 2 or len(array) != self.rows:
                return array
            self.findings.shapes.add(array.shape)
            return sites.current.value.pin_rows(array) if self.pins_rows else array

        return map_arrays(one, tree)

    def _batch_norm(
        self, layer: nnx.BatchNorm | nn.BatchNorm, run: Method, /, *args: Any, **kwargs: Any
    ) -> PyTree:
        """Calls a BatchNorm so that it averages over the devices, and the user's own `vmap`."""
        self.findings.has_own_batch_norm |= type(layer) not in _BATCH_NORMS
        given = kwargs.get("use_running_average", args[1] if len(args) > 1 else None)
        measures = not (layer.use_running_average if given is None else given)
        self.findings.measures_batches |= measures
        if self.cutter and measures:
            self.cutter.refuse_whole_statistics(layer, args[0] if args else kwargs["x"])
        mapped = sites.current.value.axis_name
        named = layer.axis_name if isinstance(layer.axis_name, tuple | list) else [layer.axis_name]
        # Names and groups that are left over from the user's own pmap loop are dropped.
        own = [name for name in named if name != mapped and is_bound(name)]
        attributes = {
            "axis_name": (*own, mapped) if mapped else tuple(own) or None,
            "axis_index_groups": layer.axis_index_groups if own else None,
        }
        with overridden(layer, attributes), jax.named_scope(BATCH_NORM):
            return run(*args, **kwargs)

    def _uses_half(self, module: Module, method: str, args: Args) -> bool:
        """Whether to run this call in 16 bits. It notes a layer that names a wider dtype."""
        # Lookups stay float32: their gradient is a long sum, which bfloat16 cuts off at 256.
        is_attend = isinstance(module, nnx.Embed | nn.Embed) and method == "attend"
        if not (self.half is not None and (is_attend or isinstance(module, _MATMULS))):
            return False
        layer: Any = module
        dtypes = [layer.param_dtype, *(x.dtype for x in args if isinstance(x, jax.Array))]
        if any(jnp.issubdtype(dtype, jnp.complexfloating) for dtype in dtypes):
            return False  # The cast would drop the imaginary part.
        if layer.dtype is None or is_attend:
            return True
        if jnp.dtype(layer.dtype).itemsize > 2:
            path = "/".join(layer.path) if isinstance(layer, nn.Module) else ""
            name = path or self.paths.get(id(layer)) or type(layer).__name__
            self.findings.wide_layers[name] = None
        return False


def changed(**settings: Any) -> contextlib.AbstractContextManager[object]:
    """Changes settings of the active policy, if there is one, for the `with` block."""
    policy = active.get()
    return set_to(active, policy and replace(policy, **settings))


@contextlib.contextmanager
def overridden(module: object, attributes: Mapping[str, object]) -> Iterator[None]:
    """Sets attributes for the `with` block. A frozen Linen module allows that in `vars` alone."""
    own = vars(module)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


@contextlib.contextmanager
def _keeping_weights(layer: nnx.Module) -> Iterator[None]:
    weights = [(x, x.get_value()) for _, x in nnx.iter_graph(layer) if isinstance(x, nnx.Param)]
    yield
    for variable, value in weights:
        variable.set_value(value)


def is_bound(axis_name: Hashable) -> bool:
    """Whether an enclosing `vmap` or `pmap` has this axis. JAX says no with a `NameError`."""
    try:
        return axis_name is not None and bool(jax.lax.axis_size(axis_name))
    except NameError:
        return False


def given_name(primitive: Primitive, params: Kwargs) -> str:
    """The name, if a traced operation comes from `checkpoint_name`; otherwise ""."""
    return params["name"] if primitive.name == "name" else ""


def is_nnx_object(value: object) -> bool:
    """An `is_leaf` that keeps `jax.tree` out of modules and variables."""
    return isinstance(value, nnx.Pytree | nnx.Variable)


def _is_weights_matmul(primitive: Primitive, *args: Any, **params: Any) -> bool:
    # A matmul with batch axes is one of activations, such as attention's scores.
    is_layer = jax.checkpoint_policies.dots_with_no_batch_dims_saveable(primitive, *args, **params)
    return is_layer or primitive is jax.lax.conv_general_dilated_p


def _offloading(keeps_matmuls: bool, primitive: Primitive, *args: Any, **params: Any) -> object:
    if given_name(primitive, params) == _BLOCK_INPUT:
        return ad_checkpoint.Offloadable(src="device", dst="pinned_host")
    return keeps_matmuls and _is_weights_matmul(primitive, *args, **params)


def map_arrays(function: Callable[[jax.Array], jax.Array], tree: PyTree) -> PyTree:
    """Maps the JAX arrays outside any module. If none changes, returns the very same `tree`."""
    leaves, structure = jax.tree.flatten(tree, is_nnx_object)
    mapped = [function(x) if isinstance(x, jax.Array) else x for x in leaves]
    unchanged = all(a is b for a, b in zip(leaves, mapped, strict=True))
    return tree if unchanged else jax.tree.unflatten(structure, mapped)
