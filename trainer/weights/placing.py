"""Puts starting weights on the devices, each of which reads only its own slice."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from meshfit import trees
from meshfit.checkpoints.checksums import checksums, digests
from meshfit.cluster import agreement, hosts
from meshfit.console import notice
from meshfit.errors import UsageError, some_of
from meshfit.model.lora import DOWN, UP
from meshfit.model.quantization import CODES
from meshfit.weights.from_runs import PrunedError
from meshfit.weights.lazy import Lazy, sliceable


def flattened(weights: object) -> dict[str, Any]:
    """Flattens the nested dict that `make_weights` returned to a dict by path."""
    if not isinstance(weights, Mapping):
        raise UsageError(
            f"make_weights returned a {type(weights).__name__}. Return a dict from path to array."
        )
    flat = traverse_util.flatten_dict(dict(weights))
    return {"/".join(map(str, keys)): array for keys, array in flat.items()}


def by_path(given: Mapping[str, Any], paths: Collection[str]) -> dict[str, Any]:
    """Replaces the dots in each name with slashes, unless the name is already one of `paths`."""
    return {n if n in paths else n.replace(".", "/"): array for n, array in given.items()}


def place_weights(
    given: Mapping[str, Any], wanted: Mapping[str, Any], lora_scale: float | None
) -> dict[str, jax.Array]:
    """Reads `given` into the shardings of `wanted`, and reports missing and unused arrays."""
    found = {name: array for name, array in given.items() if name in wanted}
    missing, unused = [n for n in wanted if n not in given], [n for n in given if n not in wanted]
    if not found:
        raise UsageError(
            f"None of the starting weights ({some_of(given, 4)}) has a path of this model "
            f"({some_of(wanted, 4)}). Rename them in weight_names or make_weights."
        )
    if mismatched := [
        f"{name} is {tuple(np.shape(array))} but the model has {wanted[name].shape}"
        for name, array in found.items()
        if tuple(np.shape(array)) != wanted[name].shape
    ]:
        raise UsageError(
            f"Starting weights of the wrong shape: {some_of(mismatched)}. Transpose them in "
            "weight_names, or leave them out in make_weights to have them initialised afresh."
        )
    if lost := [name for name in unused if _is_adapter(name, wanted)]:
        raise UsageError(
            f"The starting weights have adapters that this model lacks ({some_of(lost, 2)}), and "
            "would lose what those have learned. Set the lora keys as in that run, or start from "
            "its export with --format hub."
        )
    for name, array in found.items():
        before = array.lora_scale if isinstance(array, Lazy) else None
        if before and before != lora_scale and _is_adapter(name, wanted):
            rank = wanted[f"{name.rpartition('/')[0]}/{DOWN}".lstrip("/")].shape[-1]
            raise UsageError(
                f"The starting weights have adapters that were trained with lora.alpha="
                f"{before * rank:g}, and would be another model with any other. Set it so."
            )
    adapters = {name for name in missing if _is_adapter(name, wanted)}
    rest = f", and {len(adapters)} new ones for adapters" if adapters else ""
    notice(f"Starting from {len(found)} of the model's {len(wanted) - len(adapters)} arrays{rest}.")
    if missing := [name for name in missing if name not in adapters]:
        notice(f"Missing from the starting weights, so initialised afresh: {some_of(missing)}.")
    if unused:
        notice(f"Unused in the starting weights: {some_of(unused)}.")
    placed = _place_checked(found, wanted)
    if hosts.count() > 1:
        _require_the_same(found, placed)
    return placed


def _require_the_same(given: Mapping[str, Any], placed: Mapping[str, jax.Array]) -> None:
    """Has each shard read by the next host too, and compares it wherever it was read."""
    # What comes from a run has passed its checksums.
    names = [name for name, x in given.items() if not (isinstance(x, Lazy) and x.is_a_runs)]
    own = {name: _digests_of_shards(given[name], placed[name]) for name in names}
    first, differing = dict[tuple[str, str], str](), dict[str, int]()
    for host, arrays in enumerate(hosts.exchange(own)):
        for name, shards in arrays.items():
            if any(first.setdefault((name, at), x) != x for at, x in shards.items()):
                differing.setdefault(name, host)
    agreement.refuse(
        "the starting weights",
        differing,
        "One may have a stale copy of the file, or make_weights may draw without a seed. Give "
        "every host the same weights.",
    )


def _digests_of_shards(array: Any, placed: jax.Array) -> dict[str, str]:
    """Of this host's shards and the next one's, by index. It holds one of those at a time."""
    shards, after = placed.addressable_shards, (jax.process_index() + 1) % hosts.count()
    found: dict[str, str] = {}
    for shard in shards:
        if (at := repr(shard.index)) not in found:
            found[at] = digests({"": shard.data})[""]
    indices: Mapping[Any, Any] = placed.sharding.devices_indices_map(placed.shape)
    for device, index in indices.items():
        if device.process_index == after and repr(index) not in found:
            part = _read(sliceable(array), index, placed)
            found[repr(index)] = digests({"": jax.device_put(part, shards[0].device)})[""]
    return found


def _read(array: Any, index: tuple[slice, ...], like: trees.Shaped) -> np.ndarray:
    index = tuple(slice(*s.indices(n)[:2]) for s, n in zip(index, like.shape, strict=True))
    return np.array(array[index], like.dtype)


def _is_adapter(name: str, paths: Collection[str]) -> bool:
    layer, _, leaf = name.rpartition("/")
    kernel = trees.path_of(layer, "kernel")
    return leaf in (DOWN, UP) and (kernel in paths or f"{kernel}/{CODES}" in paths)


def place(array: Any, like: jax.ShapeDtypeStruct | jax.Array) -> jax.Array:
    """Reads one array into the dtype and the sharding of `like`. Every host calls it."""
    array = sliceable(array)
    slices: dict[str, np.ndarray] = {}

    def read(index: tuple[slice, ...]) -> np.ndarray:
        if (key := repr(index)) not in slices:  # Replicas share one read.
            slices[key] = _read(array, index, like)
        return slices[key]

    with hosts.raising_together(PrunedError):
        return trees.from_host(like.shape, like.sharding, read)


def _place_checked(found: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, jax.Array]:
    known = {n: x.checksum for n, x in found.items() if isinstance(x, Lazy) and x.checksum}
    placed: dict[str, jax.Array] = {}
    sums: dict[str, int] = {}
    for name, array in found.items():
        like = wanted[name]
        if name not in known or known[name][1] == str(like.dtype):
            placed[name] = place(array, like)
            continue
        # A checksum is of the stored bits. One array at a time, since those may be wider.
        dtype = jnp.dtype(known[name][1])
        with jax.enable_x64(jax.dtypes.canonicalize_dtype(dtype) != dtype or jax.enable_x64.value):
            as_stored = place(array, like.update(dtype=dtype))
            sums |= checksums({name: as_stored})[0]
            placed[name] = as_stored.astype(like.dtype)
    if uncast := {name: placed[name] for name in known if name not in sums}:
        sums |= checksums(uncast)[0]
    if wrong := [name for name, total in sums.items() if total != known[name][0]]:
        raise UsageError(
            f"The checkpoint to start from is damaged: the checksum of {some_of(wrong, 3)} is "
            "wrong. Set init_from to another step's folder."
        )
    return placed
