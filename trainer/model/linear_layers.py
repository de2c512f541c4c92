"""Finds the linear layers and the kernels of a model, NNX or Linen, stacked or not."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping

import jax
from flax import nnx

from meshfit.model import lora, quantized_layers
from meshfit.model.linen.bridge import Linen, add_adapter, dense_layers
from meshfit.model.policy import is_nnx_object
from meshfit.model.routing import EXPERT_AXES
from meshfit.model.stacked import Stacked, as_block
from meshfit.trees import path_of


@dataclasses.dataclass(frozen=True)
class Weight:
    """A kernel and its axes. `quantize(format)` quantises it, once its layer has any adapter."""

    kernel: nnx.Variable
    matrix: lora.Matrix
    quantize: Callable[[str], None]


@dataclasses.dataclass(frozen=True)
class Linear(Weight):
    """A linear layer. `adapt(adapter, settings)` gives it a LoRA adapter."""

    adapt: Callable[[lora.Adapter, lora.Settings], None]
    is_tied: bool = False  # Whether something else holds its kernel too, as an `Embed` may.


def linear_layers(model: nnx.Module) -> dict[str, Linear]:
    """The layers that can take an adapter, by path.

    That leaves out kernels that are shared between them, or normalised before use.
    """
    holders = [x for _, x in nnx.iter_graph(model) if isinstance(x, nnx.Pytree)]
    attributes = [value for holder in holders for value in vars(holder).values()]
    held = collections.Counter(map(id, jax.tree.leaves(attributes, is_nnx_object)))
    found = dict(_walk(model))
    uses = collections.Counter(id(layer.kernel) for layer in found.values())
    return {
        path: dataclasses.replace(layer, is_tied=held[id(layer.kernel)] > 1)
        for path, layer in found.items()
        if uses[id(layer.kernel)] == 1
    }


def kernels_of(model: nnx.Module, layers: Mapping[str, Linear]) -> dict[str, Weight]:
    """The kernels of the model's linear `layers`, if not tied, and of its `Experts`, by path."""
    found: dict[str, Weight] = {
        path_of(path, "kernel"): layer for path, layer in layers.items() if not layer.is_tied
    }
    holders, matrix = dict(nnx.iter_modules(model)), lora.Matrix(1, 1)
    for keys, x in nnx.iter_graph(model):
        if isinstance(x, nnx.Param) and x.has_metadata(EXPERT_AXES) and keys[:-1] in holders:
            quantize = functools.partial(_quantize, holders[keys[:-1]], x, matrix, False)
            found[path_of(*keys)] = Weight(x, matrix, quantize)
    return found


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
                yield path_of(*keys, *path), Linear(kernel, matrix, quantize, adapt)
        elif (own := _matrix(module)) and id(holder := holders[keys]) not in normalised:
            kernel, is_flaxs = vars(module)["kernel"], quantized_layers.has_flaxs_call(type(module))
            quantize = functools.partial(_quantize, holder, kernel, own, is_flaxs)
            yield (
                path_of(*keys),
                Linear(kernel, own, quantize, functools.partial(_adapt, holder, own)),
            )


def _matrix(module: nnx.Module) -> lora.Matrix | None:
    if not isinstance(vars(module).get("kernel"), nnx.Param):
        return None
    if isinstance(module, nnx.Linear):
        return lora.Matrix(1, 1)
    if isinstance(module, nnx.LinearGeneral) and not (module.batch_axis or module.dot_general_cls):
        return lora.Matrix(len(module.in_features), len(module.out_features))
    return None


def _adapt(
    layer: nnx.Module, matrix: lora.Matrix, adapter: lora.Adapter, settings: lora.Settings
) -> None:
    added: dict[str, object] = {**adapter, "lora_scale": settings.scale}
    if settings.dropout:  # With a key for each stacked layer, which every step replaces.
        layers = adapter[lora.DOWN].shape[: -matrix.inputs - 1]
        added["lora_dropout"] = dropout = nnx.Dropout(settings.dropout, deterministic=True)
        keys = jax.random.split(jax.random.key(0), layers)
        dropout.rngs = nnx.data(nnx.RngStream(keys, tag="dropout"))
    for name, value in added.items():
        setattr(layer, name, value)
    _change_class(layer, lora.adapted_class)


def _quantize(
    layer: nnx.Module, kernel: nnx.Variable, matrix: lora.Matrix, has_flaxs_call: bool, format: str
) -> None:
    quantized_layers.quantize(kernel, matrix, format)
    if has_flaxs_call:
        _change_class(layer, quantized_layers.widening_class)
    else:
        _change_class(layer, quantized_layers.checkpointed_class)


def _change_class(layer: nnx.Module, subclass_of: Callable[[type], type]) -> None:
    if isinstance(layer, Stacked):
        layer.block_class = subclass_of(layer.block_class)
    else:
        object.__setattr__(layer, "__class__", subclass_of(layer.__class__))
