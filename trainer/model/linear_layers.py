"""Finds the linear layers of a model, NNX or Linen, stacked or not."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator

from flax import nnx

from meshfit.model import lora, quantized_layers
from meshfit.model.linen.bridge import Linen, add_adapter, dense_layers
from meshfit.model.stacked import Stacked, as_block
from meshfit.trees import path_of


@dataclasses.dataclass(frozen=True)
class Linear:
    """A linear layer. `adapt(adapter, scale)` gives it a LoRA adapter, and after that
    `quantize(format)` quantises its kernel."""

    kernel: nnx.Variable
    matrix: lora.Matrix
    adapt: Callable[[lora.Adapter, float], None]
    quantize: Callable[[str], None]


def linear_layers(model: nnx.Module) -> dict[str, Linear]:
    """The layers, by path, on which an adapter is the same as a change to the kernel.

    That leaves out kernels that are shared between layers, or normalised before use.
    """
    found = dict(_walk(model))
    uses = collections.Counter(id(layer.kernel) for layer in found.values())
    return {path: layer for path, layer in found.items() if uses[id(layer.kernel)] == 1}


def _walk(model: nnx.Module) -> Iterator[tuple[str, Linear]]:
    holders = dict(nnx.iter_modules(model))
    modules = {keys: as_block(x) if isinstance(x, Stacked) else x for keys, x in holders.items()}
    normalised = {
        id(inner)
        for module in modules.values()
        if isinstance(module, nnx.WeightNorm | nnx.SpectralNorm)
        for _, inner in nnx.iter_modules(module.layer_instance)
    }
    for keys, module in modules.items():
        if isinstance(module, Linen):
            for path, (kernel, matrix) in dense_layers(module).items():
                adapt = functools.partial(add_adapter, module, path)
                quantize = functools.partial(quantized_layers.quantize, kernel, matrix)
                yield path_of(*keys, *path), Linear(kernel, matrix, adapt, quantize)
        elif (own := _matrix(module)) and id(holder := holders[keys]) not in normalised:
            kernel, is_flaxs = vars(module)["kernel"], quantized_layers.has_flaxs_call(type(module))
            quantize = functools.partial(_quantize, holder, own, is_flaxs)
            yield path_of(*keys), Linear(kernel, own, functools.partial(_adapt, holder), quantize)


def _matrix(module: nnx.Module) -> lora.Matrix | None:
    if not isinstance(vars(module).get("kernel"), nnx.Param):
        return None
    if isinstance(module, nnx.Linear):
        return lora.Matrix(1, 1)
    if isinstance(module, nnx.LinearGeneral) and not (module.batch_axis or module.dot_general_cls):
        return lora.Matrix(len(module.in_features), len(module.out_features))
    return None


def _adapt(layer: nnx.Module, adapter: lora.Adapter, scale: float) -> None:
    for name, value in {**adapter, "lora_scale": scale}.items():
        setattr(layer, name, value)
    _change_class(layer, lora.adapted_class)


def _quantize(layer: nnx.Module, matrix: lora.Matrix, has_flaxs_call: bool, format: str) -> None:
    quantized_layers.quantize(vars(layer)["kernel"], matrix, format)
    if has_flaxs_call:
        _change_class(layer, quantized_layers.widening_class)


def _change_class(layer: nnx.Module, subclass_of: Callable[[type], type]) -> None:
    if isinstance(layer, Stacked):
        layer.block_class = subclass_of(layer.block_class)
    else:
        object.__setattr__(layer, "__class__", subclass_of(layer.__class__))
