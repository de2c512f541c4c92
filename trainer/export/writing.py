"""Writes exported files and folders atomically. Every host takes part, and the lead writes."""

import contextlib
import dataclasses
import functools
import json
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import jax
import numpy as np
import safetensors.numpy
from etils import epath
from jax.sharding import NamedSharding

from meshfit.cluster import hosts
from meshfit.configs import limits
from meshfit.errors import UsageError, some_of
from meshfit.store import absolute, store_of
from meshfit.trees import Json
from meshfit.weights.tensor_files import INDEX, SINGLE

T = TypeVar("T")
SHARD_BYTES = 2 * 2**30
# Lists a folder's files, which are all that a later export replaces.
MANIFEST = "meshfit_export.json"


@dataclasses.dataclass(frozen=True)
class Piece:
    """An array to write, which is still on the devices."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    # Every host must call it, since it may gather.
    fetch: Callable[[], np.ndarray]

    def read(self) -> np.ndarray:
        given = self.fetch().reshape(self.shape)
        with np.errstate(over="ignore"):
            array = np.asarray(given, self.dtype, order="C")
        if array.dtype != given.dtype and np.isinf(array).sum() > np.isinf(given).sum():
            raise UsageError(f"{self.name} does not fit {self.dtype}. Use --dtype bfloat16.")
        return array


def to_host(array: jax.Array, replicated: NamedSharding, layer: int | None = None) -> np.ndarray:
    """Gathers an array, or one layer of it, to the host. It goes through a temporary copy, since
    JAX caches an array's host value for as long as the array lives."""
    return np.asarray(_gather(array, layer if layer is None else np.int32(layer), replicated))


@functools.partial(jax.jit, static_argnums=2)
def _gather(array: jax.Array, layer: np.int32 | None, replicated: NamedSharding) -> jax.Array:
    return jax.lax.with_sharding_constraint(array if layer is None else array[layer], replicated)


def on_the_lead(pieces: Sequence[Piece]) -> dict[str, np.ndarray]:
    """Reads the pieces by name on the lead host. The others help to gather, and get nothing."""
    arrays = ((piece.name, piece.read()) for piece in pieces)
    return {name: array for name, array in arrays if hosts.is_lead()}


def save_arrays(arrays: dict[str, np.ndarray], file: Path, **metadata: str) -> None:
    file.touch()
    mode = file.stat().st_mode
    safetensors.numpy.save_file(arrays, file, metadata or None)
    file.chmod(mode)  # safetensors leaves a file that only its owner can read.


@contextlib.contextmanager
def _write_errors_explained(out: epath.PathLike) -> Iterator[None]:
    try:
        yield
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"--out {out} cannot be written: {error}") from None


def _on_lead(out: epath.PathLike, function: Callable[[], object]) -> None:
    def explained() -> None:
        with _write_errors_explained(out):
            function()

    hosts.from_lead(explained)


def replace_file(out: str, write: Callable[[Path], T]) -> T:
    """Has `write` fill a temporary local file, which replaces `out` only if it succeeds."""
    with _write_errors_explained(out):
        file, store = absolute(out), store_of(out)
        if store.names(file) or os.path.isdir(file):
            raise UsageError(f"--out {out} is a folder. Name a file.")
        store.make_folder(file.parent)
        beside = store.local_path(file.parent)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=beside) as folder:
            result = write(partial := Path(folder, file.name))
            store.upload(partial, file)
    return result


def write_file(out: str, write: Callable[[Path], object]) -> None:
    """Runs `replace_file` on the lead host. Its failure is raised on every host."""
    _on_lead(out, lambda: replace_file(out, write))


class Draft:
    """A folder that is being filled, beside the one that it will replace."""

    def __init__(self, out: Path) -> None:
        self.out = out
        self._partial = out.with_name(f".{out.name}.partial")
        self._previous = out.with_name(f".{out.name}.previous")

    def add_json(self, name: str, content: Json) -> None:
        text = json.dumps(content, indent=2) + "\n"
        _on_lead(self.out, lambda: (self._partial / name).write_text(text))

    def add_copies(self, files: Mapping[str, Path]) -> None:
        def copy() -> None:
            for name, file in files.items():
                (self._partial / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(file, self._partial / name)

        _on_lead(self.out, copy)

    def add_arrays(self, name: str, pieces: Sequence[Piece]) -> None:
        arrays = on_the_lead(pieces)
        _on_lead(self.out, lambda: save_arrays(arrays, self._partial / name, format="pt"))

    def add_shards(self, pieces: Sequence[Piece]) -> None:
        """Writes safetensors of up to `SHARD_BYTES` each. The host holds one at a time."""
        sizes = [math.prod(piece.shape) * piece.dtype.itemsize for piece in pieces]
        shards, room = list[list[Piece]](), 0
        for piece, size in zip(pieces, sizes, strict=True):
            if size > room or not shards:
                shards.append([])
                room = SHARD_BYTES
            shards[-1].append(piece)
            room -= size
        if len(shards) == 1:
            return self.add_arrays(SINGLE, pieces)
        files: dict[str, str] = {}
        for number, shard in enumerate(shards, 1):
            self.add_arrays(file := f"model-{number:05}-of-{len(shards):05}.safetensors", shard)
            files |= {piece.name: file for piece in shard}
        self.add_json(INDEX, {"metadata": {"total_size": sum(sizes)}, "weight_map": files})

    def _begin(self) -> None:
        if self._previous.exists():  # An export was killed as it took the place of another.
            self._retire() if self.out.exists() else self._previous.rename(self.out)
        held = sorted(os.listdir(self.out)) if self.out.exists() else []
        if held and not _written_in(self.out):
            raise UsageError(
                f"--out {self.out} has files that are not from an export ({some_of(held, 3)}), and "
                "meshfit does not replace those. Give a new folder."
            )
        shutil.rmtree(self._partial, ignore_errors=True)
        self._partial.mkdir(parents=True)

    def _finish(self) -> None:
        if self.out.exists():
            self.out.rename(self._previous)
        try:
            self._partial.rename(self.out)
        finally:
            if self._previous.exists():
                self._retire() if self.out.exists() else self._previous.rename(self.out)

    def _retire(self) -> None:
        """Deletes the earlier export, but keeps what the user has added, such as a model card."""
        written = _written_in(self._previous)
        for name in set(os.listdir(self._previous)) - written:
            (self._previous / name).replace(self.out / name)
        shutil.rmtree(self._previous.rename(self._partial))


def _written_in(folder: Path) -> set[str]:
    try:
        content = limits.read_bytes(folder / MANIFEST, limits.CONFIG_BYTES, "")
        return {MANIFEST, *limits.load_json(content, MANIFEST)["files"]}
    except (OSError, ValueError, KeyError, TypeError):
        return set()


@contextlib.contextmanager
def drafted(out: Path, manifest: Json) -> Iterator[Draft]:
    """Yields a `Draft`, which replaces the folder `out` if the `with` block succeeds."""
    draft = Draft(out)
    _on_lead(out, draft._begin)
    try:
        yield draft
        files = sorted(os.listdir(draft._partial)) if hosts.is_lead() else []
        draft.add_json(MANIFEST, manifest | {"files": files})
        _on_lead(out, draft._finish)
    finally:
        if hosts.is_lead():
            shutil.rmtree(draft._partial, ignore_errors=True)
