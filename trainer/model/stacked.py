"""A module that stands for many like blocks, as the rest of meshfit has to know it."""

from typing import Any

from flax import nnx

# Marks, in a trace, the loop over the layers.
LAYERS = "stacked_layers"


class Stacked(nnx.Module):
    """Has the attributes of a `block_class`, with a leading layer axis on each array."""

    block_class: type
    block_count: int


def as_block(layer: Stacked) -> Any:
    """One layer's arrays under the block's own class. Both objects share their attributes."""
    block: Any = object.__new__(layer.block_class)
    object.__setattr__(block, "__dict__", vars(layer))
    return block
