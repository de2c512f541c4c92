"""Puts an adapter from `peft` onto a model's starting weights, so that it computes as it did."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from meshfit.console import notice
from meshfit.errors import UsageError, some_of
from meshfit.model.lora import DOWN, UP
from meshfit.pretrained.decoder_sizes import EMBEDDING, HEAD
from meshfit.trees import path_of
from meshfit.weights import adapters, lazy, names
from meshfit.weights.adapters import Factors
from meshfit.weights.lazy import Lazy
from meshfit.weights.names import Name


class Target(NamedTuple):
    """The model that an adapter goes onto."""

    names: Mapping[str, Name]
    aliases: Mapping[str, str]  # The other forms of those names.
    shapes: names.Shapes
    scale: float  # Of its own adapters.
    rounded: Collection[str]  # The kernels that are quantised, or have 16 bits.
    is_tied: bool  # Whether it is a decoder whose head is its token table.


def applied(given: Mapping[str, Any], base: Mapping[str, Any], target: Target) -> dict[str, Any]:
    """The `base` weights, by path, with the arrays in `given` that are from `peft`.

    An adapter goes on as the layer's own if that has its rank, and is otherwise merged.
    """
    factors: dict[str, Any]
    others: dict[str, Any]
    factors, others = (
        {target.aliases.get(name, name): x for name, x in each.items()}
        for each in adapters.taken_apart(given)
    )
    if target.is_tied and others.keys() & {HEAD, EMBEDDING}:
        head, table = others.pop(HEAD, None), others.get(EMBEDDING)
        if not (head and table and lazy.looks_the_same(head, table)):
            raise UsageError(
                "The adapter has trained the token table apart from the head, and this model ties "
                "them. Merge it in peft, set tie_word_embeddings=False, and start from that."
            )
    known = {one for name in target.names.values() for one in name.published}
    if lost := sorted((factors.keys() | others.keys()) - known):
        raise UsageError(
            f"The adapter has weights for {some_of(lost, 3)}, which this model lacks. Give "
            "from_hub the adapter's base model, with its labels, or name those layers in "
            "weight_names."
        )
    try:
        weights, merged = dict(base) | names.renamed(others, target.names, target.shapes), {}
    except UsageError as error:
        raise UsageError(
            f"{error} With from_hub, give the labels and the vocabulary that the adapter has."
        ) from None
    for path, name in target.names.items():
        if not any(layers := list(map(factors.get, name.published))):
            continue
        if path not in weights:
            raise UsageError(
                f"The adapter needs its base's weights, such as {name.published[0]}. Use from_hub, "
                "or have make_weights return read_weights(base) | read_weights(adapter)."
            )
        ranks = {each.down.shape[1] for each in layers if each}
        down, up = (path_of(path.rpartition("/")[0], leaf) for leaf in (DOWN, UP))
        if down in target.shapes and ranks == {target.shapes[down][-1]}:
            shapes = target.shapes[down], target.shapes[up]
            weights[down], weights[up] = adapters.joined(layers, *shapes, target.scale)
        else:
            merged[path] = max(ranks)
            weights[path] = _merged(weights[path], layers, name, target.shapes[path])
    if merged:
        fix = f"set lora.rank={max(merged.values())} and have lora.targets name its layers"
        if rounded := [path for path in merged if path in target.rounded]:
            raise UsageError(
                f"The adapter would be merged into {some_of(rounded, 2)}, where 16 bits or "
                f"quantize would round it away. To keep it apart, {fix}."
            )
        notice(f"The adapter is merged into {some_of(merged, 2)}. To train it further, {fix}.")
    return weights


def _merged(kernel: Any, layers: list[Factors | None], name: Name, shape: tuple[int, ...]) -> Lazy:
    nothing = next(filter(None, layers))._replace(scale=0)
    pairs = zip(name.published, layers, strict=True)
    each = {key: adapters.change(x or nothing, name.is_transposed) for key, x in pairs}
    change = names.read(name, each, shape)
    return Lazy(shape, lambda index: np.asarray(kernel[index], np.float32) + change[index])
