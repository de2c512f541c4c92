"""What `lora` and `quantize` mean for a model: which layers they change, and what trains."""

from collections.abc import Collection, Mapping, Sequence

import jax
from flax import nnx
from ml_collections import ConfigDict

from meshfit.configs.patterns import matches, select
from meshfit.configs.roles import lora_scale
from meshfit.errors import UsageError
from meshfit.model import lora
from meshfit.model.linear_layers import Linear, Weight
from meshfit.model.quantized_layers import can_quantize
from meshfit.model.spec import fold_in_name
from meshfit.pretrained.architecture import Architecture
from meshfit.trees import is_in, path_of, wide
from meshfit.weights.hub import Origin

Models = Mapping[str, tuple[Architecture, Origin]]  # The published ones, by path.


def parameters_of(model: nnx.Module) -> dict[str, nnx.Param]:
    return {path_of(*keys): x for keys, x in nnx.iter_graph(model) if isinstance(x, nnx.Param)}


def adapt(
    model: nnx.Module, layers: Mapping[str, Linear], published: Models, config: ConfigDict
) -> tuple[list[str], set[str]]:
    """Adds LoRA adapters to `model`. Returns the adapted layers' paths, and the paths to freeze.

    A published model's classification head and its grown token tables train whole.
    """
    parameters = parameters_of(model)
    frozen = select(config.freeze, parameters, "freeze")
    new = {path for path in parameters if _is_new(path, published)}
    trained = _select(config.lora.train, parameters, frozen, "lora.train", "parameter")
    for path in (trained := trained | (new - frozen)):
        if any(is_in(at, path) for at in published):
            # It has one dtype for all its weights, and 16 bits would swallow small updates.
            value = parameters[path].get_value()
            parameters[path].set_value(value.astype(wide(value.dtype)))
    old = {path: x for path, x in layers.items() if path_of(path, "kernel") not in new}
    heads = [path_of(at, "lm_head") for at in published]
    return _add_adapters(old, heads, config, frozen), parameters.keys() - trained


def _is_new(path: str, published: Models) -> bool:
    inside = (
        (size, path[len(at) :].lstrip("/"))
        for at, (size, _) in published.items()
        if is_in(at, path)
    )
    return any(size.is_new(own) for size, own in inside)


def quantize(
    kernels: Mapping[str, Weight], published: Models, frozen: Collection[str], format: str
) -> None:
    """Quantises the `frozen` kernels, but for a published model's heads, as `transformers` does."""
    wanted = {path for path in frozen if not _is_new(path, published)}
    wanted -= {path_of(at, "lm_head/kernel") for at in published}
    chosen = [x for path, x in kernels.items() if path in wanted and can_quantize(x.kernel)]
    if not chosen:
        raise UsageError(
            f"quantize={format!r} finds no frozen linear kernel, of Linear, LinearGeneral, Dense, "
            "DenseGeneral or Experts. Set lora.rank or freeze, or unset quantize."
        )
    for weight in chosen:
        weight.quantize(format)


def _add_adapters(
    layers: Mapping[str, Linear], heads: Collection[str], config: ConfigDict, frozen: set[str]
) -> list[str]:
    options = config.lora
    kernels = {path_of(path, "kernel"): path for path in layers}
    if options.targets:
        chosen = _select(options.targets, kernels, frozen, "lora.targets", "linear layer")
    else:
        chosen = {name for name, path in kernels.items() if path not in heads} - frozen
    if not chosen:
        fix = "Name some in lora.targets, or freeze less: lora freezes the weights itself."
        if not layers:
            fix = "It adapts Linear and LinearGeneral, or Dense and DenseGeneral. Unset lora.rank."
        raise UsageError(f"lora.rank={options.rank} finds no linear layer to adapt. {fix}")
    paths = [path for name, path in kernels.items() if name in chosen]
    for path in paths:
        layer, key = layers[path], fold_in_name(jax.random.key(config.seed), path)
        adapter = lora.new_adapter(layer.kernel, layer.matrix, options.rank, key)
        layer.adapt(adapter, lora.Settings(lora_scale(options), options.dropout))
    return paths


def _select(
    patterns: Sequence[str], paths: Collection[str], frozen: set[str], key: str, noun: str
) -> set[str]:
    """Like `select`, but a pattern skips `frozen` paths unless it matches nothing else."""
    chosen, result = select(patterns, paths, key, noun), set[str]()
    for pattern in patterns:
        found = {path for path in chosen if matches(pattern, path)}
        result |= found - frozen or found
    return result
