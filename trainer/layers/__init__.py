"""Memory-efficient transformer layers. They name no device, and work outside a trainer too."""

from meshfit.layers.attending import attention
from meshfit.layers.experts import Experts, balance_loss
from meshfit.layers.losses import cross_entropy
from meshfit.layers.stack import Stack

__all__ = ["Experts", "Stack", "attention", "balance_loss", "cross_entropy"]
