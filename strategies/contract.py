"""The `Strategy` base class. A strategy only places: it owns no loop, optimizer or checkpoint."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike
from ml_collections import ConfigDict

from meshfit.errors import UsageError
from meshfit.strategies import xla_options
from meshfit.strategies.arrangements import DECLARED_WIDTHS, Axes, Widths, nearest_widths
from meshfit.trees import PyTree

# For each width that splits a layer of ours: what it counts, and that layer.
_LAYERS = {"stages": ("layers", "Stack"), "experts": ("experts", "Experts")}

Role = Literal["parameter", "gradient", "optimizer", "variable"]


@dataclasses.dataclass(frozen=True)
class ArrayInfo:
    """Describes an array of the state, for `Strategy.layout`."""

    # Such as "blocks/0/up/kernel". An array that mirrors a parameter (its gradient, its moments,
    # its moving average) has that parameter's path.
    path: str
    shape: tuple[int, ...]
    dtype: DTypeLike
    role: Role
    # The axis names in the model's own Flax sharding annotation, if it has one.
    annotation: tuple[Any, ...] | None = None
    # Which of its axes holds the layers of a `Stack`, and which the experts of `Experts`.
    layer_axis: int | None = None
    expert_axis: int | None = None

    @property
    def own_axes(self) -> dict[str, int]:
        """`layer_axis` and `expert_axis`, by the name of the mesh axis that splits each."""
        axes = {"stages": self.layer_axis, "experts": self.expert_axis}
        return {name: axis for name, axis in axes.items() if axis is not None}


class Strategy:
    """Data parallelism under `jax.jit`, which subclasses vary.

    Most subclasses override `layout` alone. One that maps the step over devices itself, as pmap
    does, also sets `axis_name` and overrides `compile`, `sum` and `gather`.
    """

    # Set when traced code sees one device's rows: the name of the axis that it is mapped over.
    axis_name: str | None = None
    # The mesh axes that a batch's rows are split over.
    batch_axes: tuple[str, ...] = ("data",)
    # Which of "sequence", "experts" and "stages" it can split. When such a width is above 1,
    # `make_mesh` gives an axis of that name, and `layout` follows `ArrayInfo.own_axes`.
    supported_widths: tuple[str, ...] = ()

    def __init__(self, devices: Sequence[jax.Device], options: ConfigDict) -> None:
        """`options` is `config.strategy`."""
        self.devices = tuple(devices)
        self.options = options

    def make_mesh(self) -> Mesh:
        """A mesh of all of `self.devices`."""
        if self.options.tensor > 1:
            raise self._unsupported("tensor")
        return Mesh(np.array(self.devices), self.batch_axes)

    def layout(self, array: ArrayInfo) -> PartitionSpec:
        """How one array of the state is split over the mesh. A pure function of `array`."""
        return PartitionSpec()

    def check(self, parameters: Sequence[ArrayInfo]) -> None:
        """Raises `UsageError` if the options do not suit this model. Called before `layout`."""

    def unused_options(self) -> tuple[str, ...]:
        """The keys of `options` that this strategy reads but ignores. Setting one is warned of."""
        return ()

    def compile(self, function: Callable[..., Any], shardings: PyTree, donate: bool) -> Any:
        """Compiles `function(state, batch, extra) -> (state, result)`.

        The arrays of `batch` have a leading axis of shards, of which `function` must see those it
        is to work on. `extra` and `result` are the same on every device.

        Args:
            shardings: Those of `state`, going in and coming out.
            donate: Whether to donate `state`. If not, `function` returns None in its place.

        Returns:
            Something that is called like `function`, with global arrays, and has `lower`.
        """
        return jax.jit(
            function,
            in_shardings=(shardings, self.batch_sharding, self.replicated),
            out_shardings=(shardings if donate else None, self.replicated),
            donate_argnums=(0,) if donate else (),
            compiler_options=xla_options.unless_set_by_user(self.compiler_options()),
        )

    def compiler_options(self) -> dict[str, Any]:
        """XLA options for the default `compile`. Those in XLA_FLAGS are left out."""
        return {}

    def sum(self, tree: PyTree) -> PyTree:
        """All-reduces sums over this device's rows. Global arrays need nothing."""
        return tree

    def gather(self, rows: jax.Array) -> jax.Array:
        """All-gathers this device's rows into the whole batch, in order and differentiably."""
        return rows

    # Subclasses need not override the rest.

    @functools.cached_property
    def mesh(self) -> Mesh:
        mesh = self.make_mesh()
        # Reading only these keeps the warning for any other option that the strategy never reads.
        for key in (key for key in DECLARED_WIDTHS if self.options[key] > 1):
            is_split = key in self.supported_widths and mesh.shape.get(key) == self.options[key]
            if self.axis_name or not is_split:
                raise self._unsupported(key)
        return mesh

    def _unsupported(self, key: str, why: str = "") -> UsageError:
        return UsageError(
            f"strategy.{key}={self.options[key]} is not supported by {type(self).__name__}{why}. "
            f"Use strategy.name='fsdp', or set strategy.{key}=1."
        )

    @property
    def shards(self) -> int:
        """How many ways a batch's rows are split over devices."""
        return math.prod(self.mesh.shape[axis] for axis in self.batch_axes)

    @property
    def batch_sharding(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(self.batch_axes))

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    def sharding(self, array: ArrayInfo) -> NamedSharding:
        """`layout(array)` on the mesh. Raises `UsageError` if it does not fit."""
        spec = self.layout(array)
        try:
            sharding = NamedSharding(self.mesh, spec)
            sharding.shard_shape(array.shape)
        except Exception as error:
            raise UsageError(
                f"{type(self).__name__}.layout gave {spec} for {array.path} {array.shape}, which "
                f"does not fit the mesh {dict(self.mesh.shape)}: {error}"
            ) from None
        return sharding

    @functools.cached_property
    def axes(self) -> Axes:
        """The mesh axes that split the model. A plug-in's own axis called "experts" does not."""
        unused = [key for key in DECLARED_WIDTHS if self.options[key] == 1]
        return Axes.of({name: n for name, n in self.mesh.shape.items() if name not in unused})

    def check_widths(self, parameters: Sequence[ArrayInfo]) -> None:
        """Raises `UsageError` unless `stages` and `experts` suit the model and this layout."""
        devices = self.mesh.size  # Making the mesh refuses what the strategy does not support.
        for key, (noun, layer) in _LAYERS.items():
            if (width := self.options[key]) == 1:
                continue
            counts = {a: a.shape[a.own_axes[key]] for a in parameters if key in a.own_axes}
            if not counts:
                raise UsageError(
                    f"strategy.{key}={width}, but the model has no meshfit.layers.{layer} to "
                    f"split. Build its {noun} with one, or set strategy.{key}=1."
                )
            room = devices * width // Widths.of(self.options).product
            for array, count in counts.items():
                if count % width:
                    raise UsageError(
                        f"strategy.{key}={width} does not divide the {count} {noun} of "
                        f"{array.path}. {nearest_widths(key, width, room, *counts.values())}"
                    )
                if key not in jax.tree.leaves(tuple(self.layout(array))):
                    why = f", whose layout does not split {array.path} over {key!r}"
                    raise self._unsupported(key, why)

    def constrain(self, tree: PyTree, shardings: PyTree) -> PyTree:
        """Asks the compiler for a layout. Code mapped over devices has no layouts to ask for."""
        return tree if self.axis_name else jax.lax.with_sharding_constraint(tree, shardings)

    @functools.cached_property
    def unmapped(self) -> "Strategy":
        """The same mesh and layout under `jax.jit`, for code that has to see the whole batch."""
        return _Unmapped(self) if self.axis_name else self


class _Unmapped(Strategy):
    def __init__(self, mapped: Strategy) -> None:
        super().__init__(mapped.devices, mapped.options)
        self.batch_axes, self.mesh, self._mapped = mapped.batch_axes, mapped.mesh, mapped

    def layout(self, array: ArrayInfo) -> PartitionSpec:
        return self._mapped.layout(array)
