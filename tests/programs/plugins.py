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
