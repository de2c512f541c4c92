"""Layers that are lean on every platform. They name no device, and work outside a trainer too."""

from meshfit.layers.attending import attention
from meshfit.layers.losses import cross_entropy
from meshfit.layers.stack import Stack

__all__ = ["Stack", "attention", "cross_entropy"]
