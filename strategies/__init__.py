"""Strategies say where arrays live and where work runs. See docs/strategies.md."""

from meshfit.strategies.conformance import check_strategy
from meshfit.strategies.contract import ArrayInfo, Strategy
from meshfit.strategies.fsdp import Fsdp
from meshfit.strategies.jit import Jit
from meshfit.strategies.pmap import Pmap
from meshfit.strategies.registry import register
from meshfit.strategies.zero1 import Zero1

__all__ = ["ArrayInfo", "Fsdp", "Jit", "Pmap", "Strategy", "Zero1", "check_strategy", "register"]
