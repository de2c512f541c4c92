"""Writes exported files atomically. Every host takes part, and the lead writes."""

import contextlib
import dataclasses
import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import jax
import numpy as np
import safetensors.numpy
from etils import epath
from jax.sharding import NamedSharding

from meshfit.cluster import hosts
from meshfit.errors import UsageError
from meshfit.export.owning import Claim
from meshfit.model.quantization import Quantized
from meshfit.store import absolute, store_of

T = TypeVar("T")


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


def to_host(
    array: jax.Array | Quantized, replicated: NamedSharding, layer: tuple[int, ...] = ()
) -> np.ndarray:
    """Gathers an array, or one layer or expert of it, to the host. It goes through a temporary
    copy, since JAX caches an array's host value for as long as the array lives."""
    return np.asarray(_gather(array, tuple(map(np.int32, layer)), replicated))


@functools.partial(jax.jit, static_argnums=2)
def _gather(
    array: jax.Array | Quantized, layer: tuple[np.int32, ...], replicated: NamedSharding
) -> jax.Array:
    part = jax.tree.map(lambda x: x[layer], array) if layer else array
    whole = jax.lax.with_sharding_constraint(part, replicated)
    values = whole.unbox() if isinstance(whole, Quantized) else whole
    return jax.lax.with_sharding_constraint(values, replicated)


def on_the_lead(pieces: Sequence[Piece]) -> dict[str, np.ndarray]:
    """Reads the pieces by name on the lead host. The others help to gather, and get nothing."""
    arrays = ((piece.name, piece.read()) for piece in pieces)
    return {name: array for name, array in arrays if hosts.is_lead()}


def save_arrays(arrays: dict[str, np.ndarray], file: Path, **metadata: str) -> None:
    file.touch()
    mode = file.stat().st_mode
    safetensors.numpy.save_file(arrays, file, {"format": "pt", **metadata})
    file.chmod(mode)  # safetensors leaves a file that only its owner can read.


@contextlib.contextmanager
def _write_errors_explained(out: epath.PathLike) -> Iterator[None]:
    try:
        yield
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"--out {out} cannot be written: {error}") from None


def on_lead(out: epath.PathLike, function: Callable[[], object]) -> None:
    def explained() -> None:
        with _write_errors_explained(out):
            function()

    hosts.from_lead(explained)


def replace_file(out: str, claim: Claim, write: Callable[[Path], T]) -> T:
    """Has `write` fill a temporary local file, with the claim's stamp somewhere in it. That
    replaces `out` only if all goes well."""
    with _write_errors_explained(out):
        claim.check_file(out)
        file, store = absolute(out), store_of(out)
        store.make_folder(file.parent)
        beside = store.local_path(file.parent)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=beside) as folder:
            result = write(partial := Path(folder, file.name))
            claim.seal(partial)
            store.upload(partial, file)
    return result


def write_file(out: str, claim: Claim, write: Callable[[Path], object]) -> None:
    """Runs `replace_file` on the lead host. Its failure is raised on every host."""
    on_lead(out, lambda: replace_file(out, claim, write))
