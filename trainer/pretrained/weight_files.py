"""Matches the weights that were published for a model with its arrays, whatever they are called."""

import functools
from collections.abc import Collection, Iterator, Mapping

import jax
import jax.numpy as jnp
from flax import nnx

from meshfit.errors import UsageError, some_of
from meshfit.pretrained.architecture import Architecture
from meshfit.trees import PyTree, named
from meshfit.weights import hub, lazy, names
from meshfit.weights.lazy import Lazy
from meshfit.weights.names import Name


@functools.lru_cache(maxsize=16)
def shapes_of(size: Architecture) -> dict[str, tuple[int, ...]]:
    """The shape of each of a model's weights and batch statistics, by path."""

    def arrays() -> PyTree:
        with nnx.use_eager_sharding(False):
            model = size.model(size, None, param_dtype=jnp.dtype("float32"), rngs=nnx.Rngs(0))
        return nnx.to_pure_dict(nnx.state(model, (nnx.Param, nnx.BatchStat)))

    return {path: array.shape for path, array in named(jax.eval_shape(arrays)).items()}


@functools.lru_cache(maxsize=16)
def names_of(size: Architecture) -> dict[str, Name]:
    return {path: names.filled_in(size.name_of(path), x) for path, x in shapes_of(size).items()}


def aliases(size: Architecture) -> dict[str, str]:
    """For each other name that a weight is found under, the one that `names_of` gives it."""

    def others(name: str) -> Iterator[str]:
        older = name.replace("LayerNorm.weight", "LayerNorm.gamma")
        older = older.replace("LayerNorm.bias", "LayerNorm.beta")
        for each in (name, older, size.loaded_name(name) or name):
            yield from (each, each.removeprefix(f"{size.prefix}."))

    usual = [one for name in names_of(size).values() for one in name.published]
    return {other: name for name in usual for other in others(name)}


def open_weights(origin: hub.Origin, size: Architecture) -> dict[str, Lazy]:
    """A model's published weights, under the names of a class that has a head."""
    weights, usual, start = origin.weights(), aliases(size), f"{size.prefix}."
    if not any(name.startswith(start) for name in weights):  # It was saved with no head.
        weights = {n if n == "lm_head.weight" else start + n: x for n, x in weights.items()}
    return size.as_published({usual.get(n, n): x for n, x in weights.items()}, origin.name)


def by_path(
    weights: Mapping[str, Lazy], size: Architecture, paths: Collection[str], owner: str
) -> dict[str, Lazy]:
    """The arrays at `paths`, from `open_weights`. A head that does not suit is left out."""
    table, shapes, found = names_of(size), shapes_of(size), {}
    wanted = (one for path in paths if not size.is_in_head(path) for one in table[path].published)
    if absent := [name for name in wanted if name not in weights]:
        fix = "Fetch both again, or choose a copy that is whole and not quantised."
        if absent == ["lm_head.weight"] and "score.weight" in weights:
            fix = f"It is a classifier, so give from_hub labels={weights['score.weight'].shape[0]}."
        raise UsageError(
            f"The weights of {owner} have no {some_of(absent, 3)}, which its config calls for. "
            f"{fix}"
        )
    for path in paths:
        name, shape = table[path], list(shapes[path])
        if size.is_in_head(path):
            (key,) = name.published
            if key in weights and weights[key].shape == shapes[path][::-1]:
                found[path] = names.read(name, weights, shapes[path])
        elif size.is_new(path):
            axis = size.token_axes[path]
            shape[axis] -= size.added_tokens
            found[path] = lazy.grown(
                names.read(name, weights, tuple(shape)), axis, size.added_tokens
            )
        else:
            found[path] = names.read(name, weights, shapes[path])
    return found


def left_over(weights: Mapping[str, Lazy], used: Collection[str]) -> dict[str, Lazy]:
    """The weights that are not `used`, nor copies of a table that is, as a tied head is."""
    shapes = {x.shape for name, x in weights.items() if name not in used and len(x.shape) == 2}
    tables = [weights[name] for name in used if name in weights and weights[name].shape in shapes]
    return {
        name: array
        for name, array in weights.items()
        if name not in used and not name.endswith("inv_freq")
        if not any(lazy.looks_the_same(array, table) for table in tables)
    }


def unused(weights: Mapping[str, Lazy], size: Architecture) -> dict[str, Lazy]:
    """Of `open_weights`, those that an export hands on. A new head replaces the old ones."""
    used = {one for name in names_of(size).values() for one in name.published}
    kept = {n: x for n, x in weights.items() if not size.labels or n.startswith(f"{size.prefix}.")}
    return left_over(kept, used)
