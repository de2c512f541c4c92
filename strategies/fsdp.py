"""Fully sharded data parallelism."""

from meshfit.strategies.jit import Jit
from meshfit.strategies.registry import register


@register("fsdp")
class Fsdp(Jit):
    """Each array of the state is split along its largest axis that divides evenly."""

    sharded_roles = ("parameter", "gradient", "optimizer", "variable")
