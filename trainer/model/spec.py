"""A model's structure and shapes, found by tracing `make_model`. Nothing is allocated."""

import dataclasses
import enum
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, traverse_util
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from jax.typing import ArrayLike, DTypeLike

from meshfit import trees
from meshfit.configs.patterns import select
from meshfit.errors import UsageError
from meshfit.model import constraints
from meshfit.model.policy import is_nnx_object
from meshfit.model.quantization import CODES, SCALES, Encoding, Quantized
from meshfit.model.routing import EXPERT_AXES
from meshfit.model.site import Site
from meshfit.model.stacked import Stacked

Arrays = dict[str, jax.Array]  # By path.
Keys = tuple[Any, ...]  # A path before it is joined: attribute names and list indices.


class Kind(enum.Enum):
    PARAMETER = enum.auto()
    STATISTIC = enum.auto()
    VARIABLE = enum.auto()
    # Replaced by its own gradient, as the scales of Linen's FP8 layers are.
    OVERWRITTEN = enum.auto()
    # Random state is not stored: each step derives it from the seed and the step.
    KEY = enum.auto()
    COUNT = enum.auto()


_KINDS: dict[type, Kind] = {
    nnx.Param: Kind.PARAMETER,
    nnx.BatchStat: Kind.STATISTIC,
    nnx.variable_type_from_name(OVERWRITE_WITH_GRADIENT, allow_register=True): Kind.OVERWRITTEN,
    nnx.RngKey: Kind.KEY,
    nnx.RngCount: Kind.COUNT,
}


@dataclasses.dataclass(frozen=True)
class Slot:
    """Describes one array of the model. `annotation` and the two axes are those of `ArrayInfo`."""

    keys: Keys
    kind: Kind
    shape: tuple[int, ...]
    dtype: np.dtype
    annotation: tuple[Any, ...] | None
    layer_axis: int | None = None
    expert_axis: int | None = None
    stacked_axes: int = 0  # How many of its first axes are layers or experts.
    stacks: tuple[int, ...] = ()  # For each `Stack` that it is in, how many keys lead to that.
    is_plain: bool = False  # Whether it is a bare array, which no `nnx.Variable` holds.


class ModelSpec:
    """Builds the model from its arrays, and takes it apart again. Arrays go by path.

    Attributes:
        slots: Every array. `parameters`, `trainable`, `variables` and `overwritten` list some.
        quantized: The encoding of each quantised kernel. Its slots are its codes and its scales.
        adapted: The paths of the layers that have LoRA adapters.
        tied: Those of them whose kernel something else holds too.
        statistics: The batch statistics that training moves.
        initial_arrays: A jitted function that gives the arrays that `make_model` makes.
    """

    slots: dict[str, Slot]
    adapted: Sequence[str] = ()
    tied: Sequence[str] = ()

    def __init__(
        self,
        make_model: Callable[[nnx.Rngs], nnx.Module],
        seed: int,
        freeze: Sequence[str] | Callable[[], set[str]] = (),
        eval_mode: Sequence[str] = (),
    ) -> None:
        def initial_arrays() -> Arrays:
            # Annotations are kept as metadata; the strategy decides what they mean.
            with nnx.use_eager_sharding(False), constraints.translated(Site()):
                return self._describe(make_model(nnx.Rngs(seed)))

        # Jitted so that creating the state reuses this trace.
        self.initial_arrays = jax.jit(initial_arrays)
        self.constants = self.initial_arrays.trace().jaxpr.consts
        self.parameters = self._of_kind(Kind.PARAMETER)
        self.variables = self._of_kind(Kind.STATISTIC, Kind.VARIABLE, Kind.OVERWRITTEN)
        self.overwritten = self._of_kind(Kind.OVERWRITTEN)
        self.has_experts = any(slot.expert_axis is not None for slot in self.slots.values())
        whole = {name: self.whole_path(name) for name in self.parameters}
        listed = dict.fromkeys(whole.values())
        chosen = freeze() if callable(freeze) else select(freeze, listed, "freeze")
        frozen = {name for name, path in whole.items() if path in chosen or path in self.quantized}
        self.trainable = self._floats(name for name in self.parameters if name not in frozen)
        if not self.trainable:
            raise UsageError(
                f"freeze={freeze} leaves no parameter to train. Freeze less."
                if frozen
                else "The model has no parameters to train. Wrap its weights in nnx.Param."
            )
        wholly_frozen = self._owners(frozen) - self._owners(self.trainable)
        paths = {"/".join(map(str, keys)): keys for keys in self._modules}
        named = select(eval_mode, paths, "eval_mode", "module")
        self._in_eval_mode = {
            keys
            for path, keys in paths.items()
            if path in named or wholly_frozen & {keys, *_parents(keys)}
        }
        self.statistics = self._floats(filter(self.is_live_statistic, self.variables))

    def _describe(self, model: nnx.Module) -> Arrays:
        if not isinstance(model, nnx.Module):
            raise UsageError(
                f"make_model returned a {type(model).__name__}, not an nnx.Module. For a Linen "
                "module, return meshfit.from_linen(module, example_input, rngs=rngs)."
            )
        nnx.pop(model, nnx.Intermediate)
        claim_plain_arrays(model)
        modules = dict(nnx.iter_modules(model))
        self._modules = dict.fromkeys(modules)
        stacks = {keys for keys, module in modules.items() if isinstance(module, Stacked)}
        self._graph, state = nnx.split(model)
        self._structure = jax.tree.structure(state)
        self.slots, arrays = {}, {}
        self.quantized: dict[str, Encoding] = {}
        for keys, holder, leaf in _leaves(state):
            name = "/".join(map(str, keys))
            kind = next((k for cls, k in _KINDS.items() if isinstance(holder, cls)), Kind.VARIABLE)
            if isinstance(holder, nnx.Variable) and isinstance(holder.get_raw_value(), Quantized):
                self.quantized[name.rpartition("/")[0]] = holder.get_raw_value().encoding
            array = strong(leaf)
            depths = tuple(len(parent) for parent in _parents(keys) if parent in stacks)
            expert_axis = array.ndim - 3 if EXPERT_AXES in _metadata(holder) else None
            axes = 0 if depths else None, expert_axis, len(depths) + (expert_axis is not None)
            is_plain = isinstance(holder, jax.Array | np.ndarray)
            self.slots[name] = Slot(
                keys, kind, array.shape, array.dtype, annotation_of(holder), *axes, depths, is_plain
            )
            if kind not in (Kind.KEY, Kind.COUNT):
                arrays[name] = array
        return arrays

    def _of_kind(self, *kinds: Kind) -> list[str]:
        return [name for name, slot in self.slots.items() if slot.kind in kinds]

    def _floats(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if jnp.issubdtype(self.slots[name].dtype, jnp.inexact)]

    def _owners(self, names: Iterable[str]) -> set[Keys]:
        """The modules that hold any of these arrays, at any depth."""
        return {keys for name in names for keys in _parents(self.slots[name].keys)}

    def token_tables(self) -> set[str]:
        """The parameters with a row or a column for each token: those of Flax's `Embed` layers."""
        return {name for name in self.parameters if self.slots[name].keys[-1] == "embedding"}

    def kernel_inputs(self) -> dict[str, int]:
        """For the kernels that are known to be matrices, how many of a layer's axes are inputs."""
        return {}

    def abstract_arrays(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The shapes and dtypes of the parameters and the variables."""
        stored = ((name, self.slots[name]) for name in (*self.parameters, *self.variables))
        return {name: jax.ShapeDtypeStruct(slot.shape, slot.dtype) for name, slot in stored}

    def whole_path(self, name: str) -> str:
        """The kernel's path for its codes or its scales, and `name` for any other array."""
        kernel = name.rpartition("/")[0]
        return kernel if kernel in self.quantized else name

    def whole_arrays(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """The model's `arrays`, with each kernel's codes and scales joined as a `Quantized`."""
        whole = {self.whole_path(name): array for name, array in arrays.items()}
        return whole | {
            path: Quantized(arrays[f"{path}/{CODES}"], arrays[f"{path}/{SCALES}"], encoding)
            for path, encoding in self.quantized.items()
        }

    def nest(self, arrays: Mapping[str, Any], names: Iterable[str]) -> trees.PyTree:
        """The named arrays as nested dicts, which is how users and Optax see them."""
        return traverse_util.unflatten_dict({self.slots[name].keys: arrays[name] for name in names})

    def random_state(self, key: jax.Array) -> Arrays:
        """Fresh keys and counters for the model's own random streams."""
        arrays = {}
        for name in self._of_kind(Kind.KEY, Kind.COUNT):
            slot = self.slots[name]
            if slot.kind is Kind.COUNT:
                arrays[name] = jnp.zeros(slot.shape, slot.dtype)
            else:
                own = fold_in_name(key, name)
                arrays[name] = jax.random.split(own, slot.shape) if slot.shape else own
        return arrays

    def build(self, arrays: Mapping[str, Any], training: bool) -> nnx.Module:
        """The model with these arrays. Frozen and `eval_mode` modules are always in eval mode."""
        state = jax.tree.unflatten(self._structure, [arrays[name] for name in self.slots])
        model = nnx.merge(self._graph, state)
        (model.train if training else model.eval)()
        if training and self._in_eval_mode:
            # Parents first, since a mode is set for everything below.
            for keys, module in sorted(nnx.iter_modules(model), key=lambda pair: len(pair[0])):
                is_eval = keys in self._in_eval_mode
                if is_eval != (bool(keys) and keys[:-1] in self._in_eval_mode):
                    (module.eval if is_eval else module.train)()
        return model

    def is_live_statistic(self, name: str) -> bool:
        """Whether an array is a batch statistic of a module that is in training mode."""
        slot = self.slots[name]
        owner = next(keys for keys in reversed(_parents(slot.keys)) if keys in self._modules)
        return slot.kind is Kind.STATISTIC and owner not in self._in_eval_mode

    def changes(self, model: nnx.Module, before: Mapping[str, Any]) -> Arrays:
        """The stored arrays that were assigned since `build`. What was sown is left behind."""
        changed = {}
        for keys, _, leaf in _leaves(nnx.state(model)):
            name = "/".join(map(str, keys))
            slot = self.slots.get(name)
            if slot is None or slot.kind in (Kind.KEY, Kind.COUNT) or leaf is before[name]:
                continue
            if jnp.shape(leaf) != slot.shape:
                raise UsageError(
                    f"{name} was made with shape {slot.shape} and then set to shape "
                    f"{jnp.shape(leaf)}. State must keep its shape; sow per-example values as "
                    "nnx.Intermediate."
                )
            _check_dtype(name, slot.dtype, leaf)
            changed[name] = strong(leaf, slot.dtype)
        return changed


def _check_dtype(name: str, made: np.dtype, value: ArrayLike) -> None:
    """Refuses a value that would be cut off when it is cast to the variable's dtype, `made`."""
    given = jax.typeof(value)
    if given.dtype == made or trees.is_key(given):
        return
    kinds = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
    old, new = (
        next(i for i, kind in enumerate(kinds) if jnp.issubdtype(dtype, kind))
        for dtype in (made, given.dtype)
    )
    # Float32 is as precise as a run is, and a Python number has no width of its own.
    is_narrower = made.itemsize < min(given.dtype.itemsize, 4) and not given.weak_type
    if new > old or (new == old and is_narrower):
        raise UsageError(
            f"{name} was made as {made} and then set to {given.dtype}, which would be cut off. "
            f"Make it as {given.dtype}, or cast the value with .astype('{made}')."
        )


def strong(value: ArrayLike, dtype: DTypeLike | None = None) -> jax.Array:
    """`value` as an array that is not weakly typed, so that its type survives steps and saves."""
    array = jnp.asarray(value)
    if trees.is_key(array):
        return array
    return jax.lax.convert_element_type(array, dtype or array.dtype)


def claim_plain_arrays(model: nnx.Module) -> None:
    """Marks attributes such as `self.table = jnp.ones(...)` as data.

    Flax does so by itself for real arrays, but takes a tracer for a static value.
    """
    for _, module in list(nnx.iter_modules(model)):
        for name, value in list(vars(module).items()):
            leaves = jax.tree.leaves(value, is_nnx_object)
            if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
                setattr(module, name, nnx.data(value))


def _leaves(state: nnx.State) -> Iterable[tuple[Keys, object, jax.Array]]:
    """Each array of `state`, in flattening order, with its keys and the variable that holds it."""
    holders = jax.tree.flatten_with_path(state, lambda x: isinstance(x, nnx.Variable))[0]
    for path, holder in holders:
        for inner, leaf in jax.tree.flatten_with_path(holder)[0]:
            yield trees.keys_of((*path, *inner[1:])), holder, leaf


def _parents(keys: Keys) -> list[Keys]:
    return [keys[:i] for i in range(len(keys))]


def _metadata(holder: object) -> Mapping[str, Any]:
    return holder.get_metadata() if isinstance(holder, nnx.Variable) else {}


def annotation_of(variable: object) -> tuple[Any, ...] | None:
    """The axis names from `nnx.with_partitioning`, which Flax keeps as "out_sharding"."""
    metadata = _metadata(variable)
    names = metadata.get("out_sharding", metadata.get(EXPERT_AXES))
    names = getattr(names, "spec", names)
    return None if names is None else tuple(names)


def fold_in_name(key: jax.Array, name: str) -> jax.Array:
    """A random key of its own for `name`. Stored runs rely on how it is derived."""
    return jax.random.fold_in(key, zlib.crc32(name.encode()) >> 1)
