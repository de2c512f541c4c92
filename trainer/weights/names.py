"""Maps the model's paths to the names that its weights are published under."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from meshfit.errors import UsageError, some_of, suggest
from meshfit.weights import lazy
from meshfit.weights.lazy import Lazy

LAYER, EXPERT = "{i}", "{j}"
Shapes = Mapping[str, tuple[int, ...]]


@dataclasses.dataclass(frozen=True)
class Name:
    """The published name of one of the model's arrays."""

    published: tuple[str, ...]  # One for each layer, if the model's array is stacked.
    stacked: tuple[int, ...] = ()  # The sizes of the array's first axes, of layers and experts.
    is_transposed: bool = (
        False  # Whether its outputs and then its inputs come first, as in PyTorch.
    )


def filled_in(published: str, shape: tuple[int, ...]) -> Name:
    """The name of an array of `shape`, which has a first axis for any {i}, and then for any {j}."""
    bare, stacked = (
        published.removesuffix(".T"),
        shape[: (LAYER in published) + (EXPERT in published)],
    )
    marks = (dict(zip((LAYER, EXPERT), map(str, at), strict=False)) for at in np.ndindex(stacked))
    each = (
        bare.replace(LAYER, at.get(LAYER, "")).replace(EXPERT, at.get(EXPERT, "")) for at in marks
    )
    return Name(tuple(each), stacked, bare != published)


def resolve(table: Mapping[str, str], shapes: Shapes) -> dict[str, Name]:
    """Expands `table`, the result of `Trainer.weight_names`, to a `Name` for each path it lists."""
    texts = [x for pair in table.items() for x in pair] if isinstance(table, Mapping) else [None]
    if not all(isinstance(x, str) and x for x in texts):
        raise UsageError(
            f"weight_names returned {table!r:.80}. Return a dict from our path to their name, as "
            "in {'blocks/{i}/up/kernel': 'layers.{i}.up.weight.T'}."
        )
    names: dict[str, Name] = {}
    for pattern, published in table.items():
        for path, name in _entry(pattern, published, shapes).items():
            if names.setdefault(path, name) != name:
                raise UsageError(f"weight_names gives {path} two names. Keep one.")
    return names


def _entry(pattern: str, published: str, shapes: Shapes) -> dict[str, Name]:
    if pattern.count(LAYER) != (LAYER in published):
        raise UsageError(
            f"weight_names: {pattern!r} and {published!r} must both have {LAYER} once, or neither."
        )
    bare, is_transposed = published.removesuffix(".T"), published.endswith(".T")
    listed = re.compile(re.escape(pattern).replace(re.escape(LAYER), r"(\d+)"))
    if found := [match for path in shapes if (match := listed.fullmatch(path))]:
        return {
            match[0]: Name((bare.replace(LAYER, "".join(match.groups())),), (), is_transposed)
            for match in found
        }
    path = "/".join(key for key in pattern.split("/") if key != LAYER)
    if not shapes.get(path):
        hint = suggest(pattern, {re.sub(r"(?<=[/_])\d+(?=/)", LAYER, path) for path in shapes})
        raise UsageError(f"weight_names: {pattern!r} matches no array of the model. {hint}")
    return {path: filled_in(published, shapes[path])}


def read(name: Name, given: Mapping[str, Any], shape: tuple[int, ...]) -> Lazy:
    """Assembles one of the model's arrays, of `shape`, from the `given` weights, still unread."""
    if absent := [key for key in name.published if key not in given]:
        raise UsageError(
            f"The starting weights have no {some_of(absent, 3)}. The model has more layers than "
            "they do, or they are incomplete."
        )
    parts, own = [], shape[len(name.stacked) :]
    for key in name.published:
        array = lazy.lazy(given[key])
        if name.is_transposed and len(array.shape) < 2:
            raise UsageError(
                f"weight_names: {key} has shape {array.shape}, but .T is for a matrix or a "
                "convolution's kernel."
            )
        parts.append(lazy.split_to(lazy.as_in_flax(array) if name.is_transposed else array, own))
        if parts[-1].shape != own:
            raise UsageError(
                f"The starting weights are of the wrong shape: {key}{'.T' * name.is_transposed} is "
                f"{parts[-1].shape}, but the model has {own}. Check the model's sizes, and any .T "
                "in weight_names."
            )
    for count in reversed(name.stacked):
        parts = [lazy.stacked(parts[i : i + count]) for i in range(0, len(parts), count)]
    return parts[0]


def renamed(given: Mapping[str, Any], names: Mapping[str, Name], shapes: Shapes) -> dict[str, Any]:
    """Renames `given` weights to the model's paths, except unlisted ones and a run's own."""
    foreign = {n: x for n, x in given.items() if not (isinstance(x, Lazy) and x.is_a_runs)}
    found = {path: name for path, name in names.items() if foreign.keys() & name.published}
    used = {key for name in found.values() for key in name.published}
    kept = {name: array for name, array in given.items() if name not in used}
    return kept | {path: read(name, foreign, shapes[path]) for path, name in found.items()}
