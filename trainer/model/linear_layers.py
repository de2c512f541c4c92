"""Finds the linear layers of a model, NNX or Linen, stacked or not."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from flax import nnx

from meshfit.model import lora
from meshfit.model.linen.bridge import Linen, add_adapter, dense_layers
from meshfit.model.stacked import Stacked, as_block
from meshfit.trees import path_of


@dataclasses.dataclass(frozen=True)
class Linear:
    kernel: nnx.Variable
    matrix: lora.Matrix
    # Takes an adapter's parameters and its scale.
    adapt: Callable[[dict[str, Any], float], None]


def linear_layers(model: nnx.Module) -> dict[str, Linear]:
    """Those, by path, whose kernel is their own and is used as it is, so that an adapter on them
    is the same as a change to that kernel."""
    found = dict(_walk(model))
    uses = collections.Counter(id(layer.kernel) for layer in found.values())
    return {path: layer for path, layer in found.items() if uses[id(layer.kernel)] == 1}


def _walk(model: nnx.Module) -> Iterator[tuple[str, Linear]]:
    modules: list[tuple[Any, Any, Any]] = [
        (keys, holder, as_block(holder) if isinstance(holder, Stacked) else holder)
        for keys, holder in nnx.iter_modules(model)
    ]
    normalised = {
        id(inner)
        for _, _, module in modules
        if isinstance(module, nnx.WeightNorm | nnx.SpectralNorm)
        for _, inner in nnx.iter_modules(module.layer_instance)
    }
    for keys, holder, module in modules:
        if isinstance(module, Linen):
            for path, (kernel, matrix) in dense_layers(module).items():
                adapt = functools.partial(add_adapter, module, path)
                yield path_of(*keys, *path), Linear(kernel, matrix, adapt)
        elif (own := _matrix(module)) and id(holder) not in normalised:
            yield path_of(*keys), Linear(module.kernel, own, functools.partial(_adapt, holder))


def _matrix(module: Any) -> lora.Matrix | None:
    if not isinstance(vars(module).get("kernel"), nnx.Param):
        return None
    if isinstance(module, nnx.Linear):
        return lora.Matrix(1, 1)
    if isinstance(module, nnx.LinearGeneral) and not (module.batch_axis or module.dot_general_cls):
        return lora.Matrix(len(module.in_features), len(module.out_features))
    return None


def _adapt(layer: Any, parameters: dict[str, Any], scale: float) -> None:
    for name, value in (parameters | {"lora_scale": scale}).items():
        setattr(layer, name, value)
    if isinstance(layer, Stacked):
        layer.block_class = lora.adapted_class(layer.block_class)
    else:
        object.__setattr__(layer, "__class__", lora.adapted_class(layer.__class__))
