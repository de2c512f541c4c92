"""The base class of `layers.Stack`, for the floors below `layers/`."""

from typing import Any

from flax import nnx

# The named scope of the loop over the layers.
LAYERS = "stacked_layers"


class Stacked(nnx.Module):
    """Has the attributes of a `block_class`, with a leading layer axis on each array."""

    block_class: type
    block_count: int


def as_block(layer: Stacked) -> Any:
    """A view of `layer` as an instance of its block class. The two share one `__dict__`."""
    block: Any = object.__new__(layer.block_class)
    object.__setattr__(block, "__dict__", vars(layer))
    return block
