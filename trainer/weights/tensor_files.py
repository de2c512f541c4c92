"""Reads safetensors: one file, an index of shards, or a folder of either."""

import functools
import os
import re

import numpy as np
from etils import epath

from meshfit.configs import limits, stored
from meshfit.errors import UsageError, some_of
from meshfit.store import store_of
from meshfit.weights.lazy import Index, Lazy

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
LORA_SCALE = "meshfit_lora_scale"  # In the metadata of an export with adapters.
PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
PICKLE_ADVICE = (
    "Loading a pickle can run any code, so meshfit does not. If you trust it, load it in PyTorch "
    "and save it as safetensors, with save_pretrained or safetensors.torch.save_file."
)
# Those that safetensors can give to NumPy.
_DTYPES = re.compile(r"BOOL|[IU](8|16|32|64)|B?F16|F32|F64|C64")


def read_folder(folder: epath.Path) -> dict[str, Lazy]:
    """Opens the shards that the folder's index lists, or with no index, all its safetensors."""
    names = sorted(file.name for file in folder.iterdir() if not file.name.startswith("."))
    indexes = [name for name in names if name.endswith(".safetensors.index.json")]
    if indexes:
        indexes = [INDEX] if INDEX in indexes else indexes
        if SINGLE in names and SINGLE not in read_index(folder / indexes[0]).values():
            indexes.append(SINGLE)
        if len(indexes) > 1:
            raise UsageError(
                f"{folder} holds several sets of weights: {some_of(indexes)}. Give the path of the "
                "one that you mean, or remove the others."
            )
        return read_shards(folder / indexes[0])
    files = [name for name in names if name.endswith(".safetensors")]
    if not files:
        if pickles := [name for name in names if name.endswith(PICKLES)]:
            raise UsageError(f"{folder} has only pickles ({some_of(pickles, 3)}). {PICKLE_ADVICE}")
        raise UsageError(f"{folder} is neither a run, a checkpoint nor a set of safetensors files.")
    _require_every_shard(folder, files)
    arrays: dict[str, Lazy] = {}
    owners: dict[str, str] = {}
    for file in files:
        for name, array in read_file(folder / file).items():
            if owners.setdefault(name, file) != file:
                raise UsageError(
                    f"{name} is in both {owners[name]} and {file}, and {folder} has no index to "
                    "say which counts. Give the path of one file, or remove the other."
                )
            arrays[name] = array
    return arrays


def _require_every_shard(folder: epath.Path, files: list[str]) -> None:
    numbered = (re.fullmatch(r"(.*)-\d+-of-(\d+)\.safetensors", name) for name in files)
    sets = [found.groups() for found in numbered if found]
    for stem, count in set(sets):
        if (present := sets.count((stem, count))) < int(count):
            raise UsageError(
                f"{folder} has {present} of the {int(count)} shards of {stem}. Fetch the rest."
            )


def read_index(index: epath.Path) -> dict[str, str]:
    """Reads an index of shards: the name of the file that holds each array."""
    _require_file(index)
    content = limits.read_bytes(index, limits.INDEX_BYTES, "Check that it is an index of shards.")
    files = stored.parse_json(content, index).get("weight_map")
    if not (files and isinstance(files, dict)):
        raise UsageError(
            f"{index} has no weight_map, so it is no index of safetensors. Give the weights' own "
            "file, or their folder."
        )
    for name, file in files.items():
        is_a_name = isinstance(file, str) and file.isprintable() and 0 < len(file.encode()) < 256
        if not is_a_name or file.startswith("/") or ".." in file.split("/"):
            raise UsageError(
                f"{index} puts {name!r:.200} in {file!r:.200}. Name a file in the index's folder."
            )
    return files


def read_shards(index: epath.Path) -> dict[str, Lazy]:
    files = read_index(index)
    shards = {file: read_file(index.parent / file) for file in sorted(set(files.values()))}
    if absent := [f"{n!r:.200} in {file}" for n, file in files.items() if n not in shards[file]]:
        raise UsageError(
            f"{index} lists arrays that are not there: {some_of(absent, 3)}. The index and the "
            "shards are from different saves. Fetch them again."
        )
    return {name: shards[file][name] for name, file in files.items()}


def _require_file(file: epath.Path) -> None:
    if file.exists():
        return
    if os.path.islink(file):
        raise UsageError(
            f"{file} is a link to {os.readlink(file)}, which is missing. To copy a model out of "
            "the Hub's cache, follow its links, as `cp -rL` does."
        )
    raise UsageError(f"{file} is missing. The download or the copy was cut short; make it again.")


def read_file(file: epath.Path) -> dict[str, Lazy]:
    import safetensors

    _require_file(file)
    try:
        opened = safetensors.safe_open(store_of(file).fetch(file), "numpy")
    except (safetensors.SafetensorError, OSError) as error:
        raise UsageError(
            f"{file} cannot be read as safetensors ({error}). It is another format, a Git LFS "
            "pointer or a download that was cut short. Use a safetensors or .npz file."
        ) from None

    def read(name: str, index: Index) -> np.ndarray:
        part = opened.get_slice(name)
        if not _DTYPES.fullmatch(part.get_dtype()):
            raise UsageError(
                f"{name} in {file} is quantised, as {part.get_dtype()}. Use weights of 16 or 32 "
                "bits."
            )
        return (
            part[index] if part.get_shape() and all(part.get_shape()) else opened.get_tensor(name)
        )

    noted = (opened.metadata() or {}).get(LORA_SCALE)
    scale = float(noted) if noted else None
    shapes = {name: opened.get_slice(name).get_shape() for name in opened.keys()}  # noqa: SIM118
    return {n: Lazy(tuple(x), functools.partial(read, n), None, scale) for n, x in shapes.items()}
