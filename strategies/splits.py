"""Whether the widths `stages`, `experts` and `sequence` suit a model."""

from collections.abc import Sequence

import jax

from meshfit.errors import UsageError
from meshfit.strategies.contract import ArrayInfo, Strategy
from meshfit.strategies.layouts import Widths, nearest_widths

_LAYERS = {"stages": ("layers", "Stack"), "experts": ("experts", "Experts")}


def check_own_axes(strategy: Strategy, parameters: Sequence[ArrayInfo]) -> None:
    devices = strategy.mesh.size  # Making the mesh refuses what the strategy does not support.
    for key, (noun, layer) in _LAYERS.items():
        if (width := strategy.options[key]) == 1:
            continue
        counts = {a: a.shape[a.own_axes[key]] for a in parameters if key in a.own_axes}
        if not counts:
            raise UsageError(
                f"strategy.{key}={width}, but the model has no meshfit.layers.{layer} to split. "
                f"Build its {noun} with one, or set strategy.{key}=1."
            )
        room = devices * width // Widths.of(strategy.options).product
        for array, count in counts.items():
            if count % width:
                raise UsageError(
                    f"strategy.{key}={width} does not divide the {count} {noun} of {array.path}. "
                    + nearest_widths(key, width, room, *counts.values())
                )
            if key not in jax.tree.leaves(tuple(strategy.layout(array))):
                raise UsageError(
                    f"strategy.{key}={width} is not supported by {type(strategy).__name__}, whose "
                    f"layout does not split {array.path} over {key!r}. Use strategy.name='fsdp', "
                    f"or set strategy.{key}=1."
                )


def check_heads(heads: int, sequence: int, tensor: int, devices: int) -> None:
    """`layers.attention` shares out the query heads that `tensor` leaves on a device."""
    own = heads if heads % tensor else heads // tensor
    if own % sequence:
        left = f" that strategy.tensor={tensor} leaves of its {heads}" if own < heads else ""
        raise UsageError(
            f"strategy.sequence={sequence} does not divide the {own} query heads of attention"
            f"{left}. " + nearest_widths("sequence", sequence, own, devices)
        )
