"""What `config.lora` means for a model: which layers get adapters, and what trains."""

import zlib
from collections.abc import Collection, Mapping, Sequence

import jax
from ml_collections import ConfigDict

from meshfit.configs.errors import UsageError
from meshfit.configs.patterns import matches, select
from meshfit.model import lora
from meshfit.model.linear_layers import Linear, path_of


def scale_of(options: Mapping[str, float] | ConfigDict) -> float:
    return (options["alpha"] or options["rank"]) / options["rank"]


def adapt(
    layers: Mapping[str, Linear], heads: Collection[str], config: ConfigDict, frozen: set[str]
) -> list[str]:
    """Returns the paths of the layers that it gave adapters."""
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
        layer = layers[path]
        key = jax.random.fold_in(jax.random.key(config.seed), zlib.crc32(path.encode()) >> 1)
        adapter = lora.new_adapter(layer.kernel, layer.matrix, options.rank, key)
        layer.adapt(adapter, scale_of(options))
    return paths


def left_frozen(
    parameters: Sequence[str], adapted: Sequence[str], config: ConfigDict, frozen: set[str]
) -> set[str]:
    adapters = {path_of(path, name) for path in adapted for name in (lora.DOWN, lora.UP)}
    own = [name for name in parameters if name not in adapters]
    return set(own) - _select(config.lora.train, own, frozen, "lora.train", "parameter")


def _select(
    patterns: Sequence[str], paths: Collection[str], frozen: set[str], key: str, noun: str
) -> set[str]:
    """A pattern passes over what `freeze` matches, such as a reference, unless that is all that it
    names."""
    chosen, result = select(patterns, paths, key, noun), set[str]()
    for pattern in patterns:
        found = {path for path in chosen if matches(pattern, path)}
        result |= found - frozen or found
    return result
