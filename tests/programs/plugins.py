"""Strategies from outside meshfit: a sound one, and some with a fault each."""

import jax
from jax.sharding import PartitionSpec

from meshfit.strategies import Pmap, Strategy


class Rowwise(Strategy):
    def layout(self, array):
        fits = array.shape and array.shape[0] and array.shape[0] % len(self.devices) == 0
        return PartitionSpec("data") if fits else PartitionSpec()


class NoSum(Pmap):
    def sum(self, tree):
        return tree


class NoGatherGradient(Pmap):
    def gather(self, rows):
        return jax.lax.stop_gradient(super().gather(rows))


class Careless(Strategy):
    def layout(self, array):
        return PartitionSpec("data")


class Unnamed(Strategy):
    """Maps the step over devices, and adds up rightly, but does not say so in `axis_name`."""

    def compile(self, function, shardings, donate):
        whole = PartitionSpec()
        specs = {"in_specs": (whole, PartitionSpec("data"), whole), "out_specs": whole}
        mapped = jax.shard_map(function, mesh=self.mesh, check_vma=False, **specs)
        return super().compile(mapped, shardings, donate)

    def sum(self, tree):
        return jax.lax.psum(tree, "data")

    def gather(self, rows):
        return jax.lax.all_gather(rows, "data", tiled=True)


class Named(Unnamed):
    axis_name = "data"


class Misnamed(Unnamed):
    axis_name = "batch"
