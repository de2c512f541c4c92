"""Our paths against the names that weights are published under."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from meshfit.errors import UsageError, some_of, suggest
from meshfit.weights import lazy
from meshfit.weights.lazy import Lazy

LAYER = "{i}"
Shapes = Mapping[str, tuple[int, ...]]


@dataclasses.dataclass(frozen=True)
class Name:
    """What one of our arrays is there."""

    theirs: tuple[str, ...]  # One for each layer, if ours is stacked.
    is_stacked: bool = False
    is_transposed: bool = False


def resolve(table: Any, shapes: Shapes) -> dict[str, Name]:
    """`table` is what `weight_names` returned. The result has the paths that it lists."""
    is_table = isinstance(table, Mapping)
    if not (is_table and all(isinstance(x, str) and x for pair in table.items() for x in pair)):
        raise UsageError(
            f"weight_names returned {table!r:.80}. Return a dict from our path to their name, as "
            "in {'blocks/{i}/up/kernel': 'layers.{i}.up.weight.T'}."
        )
    names: dict[str, Name] = {}
    for ours, theirs in table.items():
        for path, name in _entry(ours, theirs, shapes).items():
            if names.setdefault(path, name) != name:
                raise UsageError(f"weight_names gives {path} two names. Keep one.")
    return names


def _entry(ours: str, theirs: str, shapes: Shapes) -> dict[str, Name]:
    if ours.count(LAYER) != (LAYER in theirs):
        raise UsageError(
            f"weight_names: {ours!r} and {theirs!r} must both have {LAYER} once, or neither."
        )
    bare, is_transposed = theirs.removesuffix(".T"), theirs.endswith(".T")
    listed = re.compile(re.escape(ours).replace(re.escape(LAYER), r"(\d+)"))
    if found := [match for path in shapes if (match := listed.fullmatch(path))]:
        return {
            match[0]: Name((bare.replace(LAYER, "".join(match.groups())),), False, is_transposed)
            for match in found
        }
    path = "/".join(key for key in ours.split("/") if key != LAYER)
    if not shapes.get(path):
        hint = suggest(ours, {re.sub(r"(?<=[/_])\d+(?=/)", LAYER, path) for path in shapes})
        raise UsageError(f"weight_names: {ours!r} matches no array of the model. {hint}")
    layers = tuple(bare.replace(LAYER, str(layer)) for layer in range(shapes[path][0]))
    return {path: Name(layers, True, is_transposed)}


def read(name: Name, given: Mapping[str, Any], shape: tuple[int, ...]) -> Lazy:
    """Their arrays as one of ours, still unread."""
    if absent := [one for one in name.theirs if one not in given]:
        raise UsageError(
            f"The starting weights have no {some_of(absent, 3)}. The model has more layers than "
            "they do, or they are incomplete."
        )
    parts = []
    for one in name.theirs:
        array = lazy.lazy(given[one])
        if name.is_transposed and len(array.shape) != 2:
            raise UsageError(f"weight_names: {one} has shape {array.shape}, but .T is for 2 axes.")
        parts.append(
            lazy.split_to(array.T if name.is_transposed else array, shape[name.is_stacked :])
        )
        if parts[-1].shape != shape[name.is_stacked :]:
            raise UsageError(
                f"The starting weights are of the wrong shape: {one}{'.T' * name.is_transposed} is "
                f"{parts[-1].shape}, but the model has {shape[name.is_stacked :]}. Check the "
                "model's sizes, and any .T in weight_names."
            )
    return lazy.stacked(parts) if name.is_stacked else parts[0]


def renamed(given: Mapping[str, Any], names: Mapping[str, Name], shapes: Shapes) -> dict[str, Any]:
    """`given` under our paths. What is not listed, or comes from a run, keeps its name."""
    foreign = {n: x for n, x in given.items() if not (isinstance(x, Lazy) and x.checksum)}
    found = {path: name for path, name in names.items() if foreign.keys() & name.theirs}
    used = {one for name in found.values() for one in name.theirs}
    kept = {name: array for name, array in given.items() if name not in used}
    return kept | {path: read(name, foreign, shapes[path]) for path, name in found.items()}
