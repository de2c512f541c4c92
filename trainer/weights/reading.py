"""Finds starting weights, in a run, a checkpoint, an archive or safetensors."""

import functools
import os
import zipfile
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from etils import epath

from meshfit.errors import UsageError
from meshfit.store import absolute, store_of
from meshfit.weights import adapters, from_runs, hub, tensor_files
from meshfit.weights.lazy import Index, Lazy


def read_weights(path: epath.PathLike) -> dict[str, Any]:
    """Returns the arrays at `path` by name: a run, a checkpoint, an `.npz`, or safetensors.

    safetensors may be a file, an index of shards, a folder of them, or `hf://org/name`. Each value
    has a `shape` and a `T`, and can be sliced; nothing is read until then.
    """
    if str(path).startswith(hub.SCHEME):
        return hub.read_address(str(path))
    found, given = absolute(path), epath.Path(path)
    if step := from_runs.agreed_step_at(path):
        return from_runs.read_step(step)
    if found.is_dir():
        return _read_folder(found)
    # The Hub's cache links each file to a blob, which has neither its suffix nor its siblings.
    file = absolute(given.parent) / given.name
    if not (file.exists() or os.path.islink(file)):
        raise UsageError(f"The weights {found} do not exist. Check init_from, or the path given.")
    if file.suffix == ".json":
        return tensor_files.read_shards(file)
    if file.suffix != ".safetensors" and zipfile.is_zipfile(local := store_of(file).fetch(file)):
        return _read_npz(Path(local))
    return _with_any_scales(tensor_files.read_file(file), file.parent)


def _read_folder(folder: epath.Path) -> dict[str, Lazy]:
    if (folder / "snapshots").exists():
        raise UsageError(
            f"{folder} is the Hub's cache of every revision of a model. Give one of the folders "
            f"in {folder / 'snapshots'}."
        )
    return _with_any_scales(tensor_files.read_folder(folder), folder)


def _with_any_scales(arrays: dict[str, Lazy], folder: epath.Path) -> dict[str, Lazy]:
    """A `peft` adapter has its scale in the config beside it."""
    config = folder / adapters.ADAPTER_CONFIG
    if not (adapters.is_from_peft(arrays) and config.exists()):
        return arrays
    return adapters.with_scales(arrays, Path(store_of(config).fetch(config)))


def _read_npz(file: Path) -> dict[str, Lazy]:
    """Opens an `.npz`, which cannot be sliced, so one whole array is in memory at a time."""
    archive = np.load(file)
    if any(name.endswith(".pkl") for name in archive.files):
        raise UsageError(f"{file} is a pickle from PyTorch. {tensor_files.PICKLE_ADVICE}")

    @functools.lru_cache(maxsize=1)
    def whole(name: str) -> np.ndarray:
        array = archive[name]
        # NumPy saves bfloat16 as two bytes of no type.
        return array.view(jnp.bfloat16) if array.dtype == np.dtype("V2") else array

    try:
        shapes = {name: whole(name).shape for name in archive.files}
    except (ValueError, AttributeError, zipfile.BadZipFile) as error:
        raise UsageError(
            f"{file} is not an archive of plain NumPy arrays ({error}). Save it with "
            "numpy.savez(file, **arrays), or as safetensors."
        ) from None

    def read(name: str, index: Index) -> np.ndarray:
        return whole(name)[index]

    return {name: Lazy(shape, functools.partial(read, name)) for name, shape in shapes.items()}
