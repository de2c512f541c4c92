"""Starting weights from files, of which each device reads only its own slice."""

import dataclasses
import functools
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath
from flax import traverse_util

from meshfit import trees
from meshfit.checkpoints import record as records
from meshfit.checkpoints import steps
from meshfit.checkpoints.checksums import checksums
from meshfit.configs import stored
from meshfit.configs.errors import UsageError, some_of
from meshfit.console import notice
from meshfit.store import absolute, store_of


def read_weights(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The arrays in a run directory, a checkpoint, an `.npz`, or safetensors, by name.

    safetensors may be a file, an index of shards, or a folder of them. Each value has a `shape`
    and can be sliced; nothing is read until then.
    """
    found = absolute(path)
    if (found.parent.name, found.name) == ("checkpoints", "best") and not found.exists():
        found = found.parent / str(steps.find_step(found.parent, "best"))
    if not found.exists():
        raise UsageError(f"The weights {found} do not exist. Check init_from, or the path given.")
    if found.is_dir():
        if (found / "checkpoints").exists():
            listed = steps.list_steps(found / "checkpoints")
            if not listed:
                raise UsageError(f"{found} has no checkpoint to start from. Train it first.")
            return _read_checkpoint(found / "checkpoints" / str(listed[-1]))
        if (found / records.RECORD).exists():
            return _read_checkpoint(found)
        files = sorted(file for file in found.iterdir() if file.suffix == ".safetensors")
    elif found.suffix == ".json":
        shards = stored.parse_json(found.read_bytes(), found).get("weight_map", {})
        files = [found.parent / name for name in sorted(set(shards.values()))]
    elif zipfile.is_zipfile(found):
        return _read_npz(Path(found))
    else:
        files = [found]
    if not files:
        raise UsageError(f"{found} is neither a run, a checkpoint nor a set of safetensors files.")
    return {name: array for file in files for name, array in _read_safetensors(file).items()}


@dataclasses.dataclass(frozen=True)
class _Lazy:
    shape: tuple[int, ...]
    read: Any
    # Set for an array from a checkpoint, with the dtype that it was computed in.
    checksum: tuple[int, str] | None = None

    def __getitem__(self, index: Any) -> np.ndarray:
        return self.read(index)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.read(tuple(slice(0, n) for n in self.shape)), dtype)


def _read_safetensors(file: epath.Path) -> dict[str, _Lazy]:
    import safetensors

    try:
        opened = safetensors.safe_open(os.fspath(file), "numpy")
    except (safetensors.SafetensorError, OSError) as error:
        raise UsageError(
            f"{file} cannot be read as safetensors ({error}). It is another format, a Git LFS "
            "pointer or a download that was cut short. Use a local safetensors or .npz file."
        ) from None

    def read(name: str, index: Any) -> np.ndarray:
        part = opened.get_slice(name)
        return (
            part[index] if part.get_shape() and all(part.get_shape()) else opened.get_tensor(name)
        )

    return {
        name: _Lazy(tuple(opened.get_slice(name).get_shape()), functools.partial(read, name))
        for name in opened.keys()  # noqa: SIM118
    }


def _read_npz(file: Path) -> dict[str, _Lazy]:
    """An archive cannot be sliced, so this holds one whole array at a time."""
    archive = np.load(file)
    whole = functools.lru_cache(maxsize=1)(archive.__getitem__)
    try:
        shapes = {name: whole(name).shape for name in archive.files}
    except (ValueError, AttributeError, zipfile.BadZipFile) as error:
        raise UsageError(
            f"{file} is not an archive of plain NumPy arrays ({error}). Save it with "
            "numpy.savez(file, **arrays), or as safetensors."
        ) from None
    return {n: _Lazy(s, lambda index, name=n: whole(name)[index]) for n, s in shapes.items()}


def _read_checkpoint(folder: epath.Path) -> dict[str, _Lazy]:
    import tensorstore

    try:
        record = records.read_record(folder)
    except records.DamageError as error:
        raise UsageError(
            f"{folder} is damaged: {error}. Start from another step's folder."
        ) from None
    store = {"driver": "ocdbt", "base": store_of(folder).kvstore(folder / records.STATE)}

    def read(name: str, index: Any) -> np.ndarray:
        spec = {"driver": "zarr", "kvstore": store | {"path": name.replace("/", ".")}}
        try:
            return tensorstore.open(spec, read=True).result()[index].read().result()
        except ValueError as error:
            raise UsageError(f"{name} cannot be read from {folder}: {error!s:.200}") from None

    # The average comes last: where there is one, it is the model that the run produced.
    return {
        name.removeprefix(field): _Lazy(
            tuple(about["shape"]),
            functools.partial(read, name),
            (about["checksum"], about["dtype"]),
        )
        for field in ("params/", "variables/", "ema/", "ema_variables/")
        for name, about in record.arrays.items()
        if name.startswith(field) and all(about["shape"])
    }


def place_weights(weights: Any, wanted: Mapping[str, Any]) -> dict[str, jax.Array]:
    """Reads `weights` into the layouts of `wanted`, and reports what does not correspond."""
    if not isinstance(weights, Mapping):
        raise UsageError(
            f"make_weights returned a {type(weights).__name__}. Return a dict from path to array."
        )
    flat = traverse_util.flatten_dict(dict(weights))
    given = {"/".join(map(str, keys)): array for keys, array in flat.items()}
    given = {n if n in wanted else n.replace(".", "/"): array for n, array in given.items()}
    found = {name: array for name, array in given.items() if name in wanted}
    missing, unused = [n for n in wanted if n not in given], [n for n in given if n not in wanted]
    if not found:
        raise UsageError(
            f"None of the starting weights ({some_of(given, 4)}) has a path of this model "
            f"({some_of(wanted, 4)}). Rename them in make_weights."
        )
    if mismatched := [
        f"{name} is {_shape(array)} but the model has {wanted[name].shape}"
        for name, array in found.items()
        if _shape(array) != wanted[name].shape
    ]:
        raise UsageError(
            f"Starting weights of the wrong shape: {some_of(mismatched)}. In make_weights, "
            "transpose them, or leave them out to have them initialised afresh."
        )
    notice(f"Starting from {len(found)} of the model's {len(wanted)} arrays.")
    if missing:
        notice(f"Missing from the starting weights, so initialised afresh: {some_of(missing)}.")
    if unused:
        notice(f"Unused in the starting weights: {some_of(unused)}.")
    placed = {name: _place(array, wanted[name]) for name, array in found.items()}
    _verify(found, placed)
    return placed


def _shape(array: Any) -> tuple[int, ...]:
    return tuple(array.get_shape() if hasattr(array, "get_shape") else np.shape(array))


def _place(array: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
    if isinstance(array, jax.Array) or not hasattr(array, "__getitem__") or isinstance(array, list):
        array = np.asarray(array)
    slices: dict[tuple[slice, ...] | str, np.ndarray] = {}

    def read(index: Any) -> np.ndarray:
        index = tuple(slice(*s.indices(n)[:2]) for s, n in zip(index, like.shape, strict=True))
        if (key := repr(index)) not in slices:  # Replicas share one read.
            slices[key] = np.array(array[index], like.dtype)
        return slices[key]

    return trees.from_host(like.shape, like.sharding, read)


def _verify(found: Mapping[str, Any], placed: Mapping[str, jax.Array]) -> None:
    known = {n: x.checksum for n, x in found.items() if isinstance(x, _Lazy) and x.checksum}
    known = {n: checksum for n, checksum in known.items() if checksum[1] == str(placed[n].dtype)}
    sums = checksums({name: placed[name] for name in known})[0] if known else {}
    if wrong := [name for name, total in sums.items() if total != known[name][0]]:
        raise UsageError(
            f"The checkpoint to start from is damaged: the checksum of {some_of(wrong, 3)} is "
            "wrong. Set init_from to another step's folder."
        )
