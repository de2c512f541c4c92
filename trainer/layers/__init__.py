"""Layers that are lean on every platform. They name no device, and work outside a trainer too."""

from meshfit.layers.attending import attention
from meshfit.layers.losses import cross_entropy

__all__ = ["attention", "cross_entropy"]
