"""Data parallelism under `jax.jit`, with optional tensor parallelism."""

from collections.abc import Sequence
from typing import Any

from jax.sharding import Mesh, PartitionSpec

from meshfit.strategies import compiling, meshes
from meshfit.strategies.contract import ArrayInfo, Role, Strategy
from meshfit.strategies.layouts import Widths
from meshfit.strategies.registry import register
from meshfit.strategies.rules import check_rules, wanted_axes


@register("jit")
class Jit(Strategy):
    """Splits the batch. Every device holds the whole state, but for what `tensor` splits."""

    batch_axes = ("replica", "data")
    # The kinds of array that are also split over the "data" axis.
    sharded_roles: tuple[Role, ...] = ()

    def make_mesh(self) -> Mesh:
        return meshes.make_mesh(self.devices, Widths.of(self.options))

    def unused_options(self) -> tuple[str, ...]:
        is_as_shipped = type(self).layout is Jit.layout
        return ("replicas",) if is_as_shipped and not self.sharded_roles else ()

    def check(self, parameters: Sequence[ArrayInfo]) -> None:
        check_rules(self.options.rules, parameters, self.options.tensor)

    def compiler_options(self) -> dict[str, Any]:
        if len(self.devices) == 1 and self.devices[0].platform == "cpu":
            return compiling.for_one_cpu()
        scatters = "gradient" in self.sharded_roles and self.mesh.shape["data"] > 1
        return compiling.SCATTER_EARLY if scatters and self.devices[0].platform == "gpu" else {}

    def layout(self, array: ArrayInfo) -> PartitionSpec:
        wanted = wanted_axes(array, self.options.rules)
        data, tensor = self.mesh.shape["data"], self.mesh.shape["tensor"]
        spec: list[tuple[str, ...]] = [()] * len(array.shape)
        sizes = list(array.shape)
        if (
            tensor > 1
            and "tensor" in wanted
            and sizes[axis := wanted.index("tensor")] % tensor == 0
        ):
            spec[axis] = ("tensor",)
            sizes[axis] //= tensor
        if data > 1 and array.role in self.sharded_roles:
            divisible = [i for i, size in enumerate(sizes) if size and size % data == 0]
            if divisible:
                axis = max(divisible, key=lambda i: (wanted[i] == "data", not spec[i], sizes[i]))
                spec[axis] += ("data",)
        return PartitionSpec(*(axes or None for axes in spec)) if any(spec) else PartitionSpec()
