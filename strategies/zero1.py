"""ZeRO stage 1: data parallelism with a sharded optimizer."""

from meshfit.strategies.jit import Jit
from meshfit.strategies.registry import register


@register("zero1")
class Zero1(Jit):
    """Parameters are whole; each device updates a share of them and holds its moments."""

    sharded_roles = ("gradient", "optimizer")
