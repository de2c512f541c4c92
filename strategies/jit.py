"""Data parallelism under `jax.jit`, with tensor, sequence, expert and pipeline parallelism."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh, PartitionSpec
from ml_collections import ConfigDict

from meshfit.strategies import meshes, xla_options
from meshfit.strategies.arrangements import DECLARED_WIDTHS, Widths
from meshfit.strategies.contract import ArrayInfo, Role, Strategy
from meshfit.strategies.registry import register
from meshfit.strategies.rules import check_rules, wanted_axes


@register("jit")
class Jit(Strategy):
    """Splits the batch. Every device holds the whole state, but for what a width splits."""

    batch_axes: tuple[str, ...] = ("replica", "data")
    supported_widths = DECLARED_WIDTHS
    # The roles of the arrays that are also sharded over the data-parallel devices, as in ZeRO.
    sharded_roles: tuple[Role, ...] = ()

    def __init__(self, devices: Sequence[jax.Device], options: ConfigDict) -> None:
        super().__init__(devices, options)
        if options.experts > 1:  # Outside the experts, those devices have rows of their own.
            self.batch_axes = (*self.batch_axes, "experts")

    def make_mesh(self) -> Mesh:
        return meshes.make_mesh(self.devices, Widths.of(self.options))

    def unused_options(self) -> tuple[str, ...]:
        is_as_shipped = type(self).layout is Jit.layout
        return ("replicas",) if is_as_shipped and not self.sharded_roles else ()

    def check(self, parameters: Sequence[ArrayInfo]) -> None:
        check_rules(self.options.rules, parameters, self.options.tensor)

    def compiler_options(self) -> dict[str, Any]:
        platform = self.devices[0].platform
        if len(self.devices) == 1 and platform == "cpu":
            return xla_options.for_one_cpu()
        scatters = "gradient" in self.sharded_roles and bool(self._sharding_axes())
        return xla_options.SCATTER_EARLY if scatters and platform == "gpu" else {}

    def layout(self, array: ArrayInfo) -> PartitionSpec:
        wanted, widths = wanted_axes(array, self.options.rules), self.mesh.shape
        chosen = {"tensor": wanted.index("tensor")} if "tensor" in wanted else {}
        spec: list[tuple[str, ...]] = [()] * len(array.shape)
        sizes = list(array.shape)
        for name, axis in (array.own_axes | chosen).items():
            if widths.get(name, 1) > 1 and sizes[axis] % widths[name] == 0:
                spec[axis] += (name,)
                sizes[axis] //= widths[name]

        def merit(axis: int) -> tuple[int, ...]:
            # A split layer axis would be gathered whole, not a layer at a time.
            return axis != array.layer_axis, wanted[axis] == "data", not spec[axis], sizes[axis]

        names = self._sharding_axes() if array.role in self.sharded_roles else []
        names = [name for name in names if name not in array.own_axes]
        for end in range(len(names), 0, -1):
            width = math.prod(widths[name] for name in names[:end])
            if divisible := [i for i, size in enumerate(sizes) if size and size % width == 0]:
                spec[max(divisible, key=merit)] += tuple(names[:end])
                break
        return PartitionSpec(*(axes or None for axes in spec)) if any(spec) else PartitionSpec()

    def _sharding_axes(self) -> list[str]:
        """The mesh axes whose devices work on different tokens, and so can share out state."""
        shared = [key for key in ("experts", "sequence") if self.options[key] > 1]
        return ["data", *shared] if self.mesh.shape["data"] > 1 else shared
