"""A model's structure and shapes, found by tracing `make_model`. Nothing is allocated."""

import dataclasses
import enum
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx, traverse_util
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT

from meshfit import trees
from meshfit.configs.patterns import select
from meshfit.errors import UsageError
from meshfit.model import constraints
from meshfit.model.routing import EXPERT_AXES
from meshfit.model.site import Site
from meshfit.model.stacked import Stacked

Arrays = dict[str, jax.Array]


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
    """One array of the model."""

    keys: tuple[Any, ...]
    kind: Kind
    shape: tuple[int, ...]
    dtype: Any
    annotation: tuple[Any, ...] | None
    layer_axis: int | None = None
    expert_axis: int | None = None


class ModelSpec:
    """Builds the model from its arrays, and takes it apart again. Arrays go by path."""

    slots: dict[str, Slot]

    def __init__(
        self,
        make_model: Callable[[nnx.Rngs], Any],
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
        frozen = freeze() if callable(freeze) else select(freeze, self.parameters, "freeze")
        self.trainable = [
            name
            for name in self.parameters
            if name not in frozen and jnp.issubdtype(self.slots[name].dtype, jnp.inexact)
        ]
        if not self.trainable:
            raise UsageError(
                f"freeze={freeze} leaves no parameter to train. Freeze less."
                if frozen
                else "The model has no parameters to train. Wrap its weights in nnx.Param."
            )
        wholly_frozen = self._owners(frozen) - self._owners(self.trainable)
        paths = {"/".join(map(str, keys)): keys for keys in self._modules}
        self._in_eval_mode = {
            paths[path] for path in select(eval_mode, paths, "eval_mode", "module")
        }
        self._in_eval_mode |= {
            keys
            for keys in self._modules
            if any(keys[:i] in wholly_frozen for i in range(len(keys) + 1))
        }
        # Those that training moves, and an average of the weights has to be evaluated with.
        self.statistics = [
            name
            for name in self._of_kind(Kind.STATISTIC)
            if self.is_live_statistic(name) and jnp.issubdtype(self.slots[name].dtype, jnp.inexact)
        ]

    def _describe(self, model: Any) -> Arrays:
        if not isinstance(model, nnx.Module):
            raise UsageError(
                f"make_model returned a {type(model).__name__}, not an nnx.Module. For a Linen "
                "module, return meshfit.from_linen(module, example_input, rngs=rngs)."
            )
        nnx.pop(model, nnx.Intermediate)
        claim_plain_arrays(model)
        self._modules = dict.fromkeys(keys for keys, _ in nnx.iter_modules(model))
        self.stacks = {
            k: m.block_class for k, m in nnx.iter_modules(model) if isinstance(m, Stacked)
        }
        self._graph, state = nnx.split(model)
        self._structure = jax.tree.structure(state)
        self.slots, arrays = {}, {}
        for keys, holder, leaf in _leaves(state):
            name = "/".join(map(str, keys))
            kind = next((k for cls, k in _KINDS.items() if isinstance(holder, cls)), Kind.VARIABLE)
            array = strong(leaf)
            metadata = holder.get_metadata() if isinstance(holder, nnx.Variable) else {}
            self.slots[name] = Slot(
                keys,
                kind,
                array.shape,
                array.dtype,
                _annotation(metadata),
                layer_axis=0 if any(keys[: len(k)] == k for k in self.stacks) else None,
                expert_axis=array.ndim - 3 if EXPERT_AXES in metadata else None,
            )
            if kind not in (Kind.KEY, Kind.COUNT):
                arrays[name] = array
        return arrays

    def _of_kind(self, *kinds: Kind) -> list[str]:
        return [name for name, slot in self.slots.items() if slot.kind in kinds]

    def _owners(self, names: Iterable[str]) -> set[tuple[Any, ...]]:
        paths = (self.slots[name].keys for name in names)
        return {keys[:i] for keys in paths for i in range(len(keys))}

    def abstract_arrays(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The shapes and dtypes of the parameters and the variables."""
        stored = ((name, self.slots[name]) for name in (*self.parameters, *self.variables))
        return {name: jax.ShapeDtypeStruct(slot.shape, slot.dtype) for name, slot in stored}

    def nest(self, arrays: Mapping[str, Any], names: Iterable[str]) -> dict[Any, Any]:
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
                own = jax.random.fold_in(key, zlib.crc32(name.encode()) >> 1)
                arrays[name] = jax.random.split(own, slot.shape) if slot.shape else own
        return arrays

    def build(self, arrays: Mapping[str, Any], training: bool) -> nnx.Module:
        state = jax.tree.unflatten(self._structure, [arrays[name] for name in self.slots])
        model = nnx.merge(self._graph, state)
        if not training:
            model.eval()
            return model
        model.train()
        if self._in_eval_mode:
            # Parents first, since a mode is set for everything below.
            for keys, module in sorted(nnx.iter_modules(model), key=lambda pair: len(pair[0])):
                is_eval = keys in self._in_eval_mode
                if is_eval and not (keys and keys[:-1] in self._in_eval_mode):
                    module.eval()
                elif not is_eval and keys[:-1] in self._in_eval_mode:
                    module.train()
        return model

    def is_live_statistic(self, name: str) -> bool:
        slot = self.slots[name]
        if slot.kind is not Kind.STATISTIC:
            return False
        above = (slot.keys[:i] for i in reversed(range(len(slot.keys))))
        return next(keys for keys in above if keys in self._modules) not in self._in_eval_mode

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


def _check_dtype(name: str, made: Any, value: Any) -> None:
    """State keeps its dtype, so a value that is assigned to it is cast."""
    given = jax.typeof(value)
    if given.dtype == made or trees.is_key(given):
        return
    kinds = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
    old, new = (
        next(i for i, kind in enumerate(kinds) if jnp.issubdtype(dtype, kind))
        for dtype in (made, given.dtype)
    )
    what = f"{name} was made as {made} and then set to {given.dtype}"
    fix = f"Make it as {given.dtype}, or cast the value with .astype('{made}')."
    # Float32 is as precise as a run is, and a Python number has no width of its own.
    is_narrower = made.itemsize < min(given.dtype.itemsize, 4) and not given.weak_type
    if new > old or (new == old and is_narrower):
        raise UsageError(f"{what}, which would be cut off. {fix}")


def strong(value: Any, dtype: Any = None) -> jax.Array:
    """`value` as an array that is not weakly typed, so that its type survives steps and saves."""
    array = jnp.asarray(value)
    if trees.is_key(array):
        return array
    return jax.lax.convert_element_type(array, dtype or array.dtype)


def claim_plain_arrays(model: nnx.Module) -> None:
    """Flax takes `self.table = jnp.ones(...)` for data, but under a trace for a static value."""
    for _, module in list(nnx.iter_modules(model)):
        for name, value in list(vars(module).items()):
            leaves = jax.tree.leaves(value, lambda x: isinstance(x, nnx.Pytree | nnx.Variable))
            if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
                setattr(module, name, nnx.data(value))


def _leaves(state: nnx.State) -> Iterable[tuple[tuple[Any, ...], Any, Any]]:
    """Each array of `state`, in flattening order, with its keys and the variable that holds it."""
    holders = jax.tree.flatten_with_path(state, lambda x: isinstance(x, nnx.Variable))[0]
    for path, holder in holders:
        for inner, leaf in jax.tree.flatten_with_path(holder)[0]:
            yield trees.keys_of((*path, *inner[1:])), holder, leaf


def _annotation(metadata: Mapping[str, Any]) -> tuple[Any, ...] | None:
    names = metadata.get("out_sharding", metadata.get(EXPERT_AXES))
    names = getattr(names, "spec", names)
    return None if names is None else tuple(names)
