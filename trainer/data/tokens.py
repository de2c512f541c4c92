"""Token files, memory-mapped and cut into windows."""

import os
import tokenize
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from etils.epath import PathLike
from numpy.typing import DTypeLike

from meshfit.configs.values import read_argument, whole
from meshfit.errors import UsageError

# llm.c's header is 256 of int32: a magic number, a version, the number of tokens, and zeros.
_HEADER_BYTES = 1024
_TOKEN_MAGIC: dict[int, np.dtype] = {20240520: np.dtype("<u2"), 20240801: np.dtype("<u4")}
_NOT_TOKENS = {
    b"PK\x03\x04": "a zip archive, as numpy.savez and torch.save write",
    b"\x1f\x8b\x08": "compressed with gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"version https://git-lfs": "a Git LFS pointer",
    (20240522).to_bytes(4, "little"): "one of llm.c's multiple-choice evaluations",
}


def from_tokens(
    files: PathLike | Sequence[PathLike],
    length: int,
    *,
    dtype: DTypeLike | None = None,
    separator: int | None = None,
) -> "Windows":
    """Examples `{"inputs": ..., "targets": ...}` of `length` tokens, the targets one token later.

    Each of `files` is a 1-D `.npy`, has llm.c's header, or is raw tokens of `dtype`. Windows do
    not overlap or cross files, and a file's last few tokens are left out if they do not fill one.
    `separator` is the token that ends a document. With it, a window gains `segments`, which numbers
    its documents from 1, and `positions` within each.
    """
    length = read_argument("from_tokens: length", length, whole(1))
    if separator is not None:
        separator = read_argument("from_tokens: separator", separator, whole(0))
    names = [files] if isinstance(files, str | os.PathLike) else files
    return Windows([Path(name).expanduser() for name in names], length, dtype, separator)


class Windows:
    """The dataset behind `from_tokens`."""

    def __init__(
        self, files: list[Path], length: int, dtype: DTypeLike | None, separator: int | None
    ) -> None:
        self._arguments = (files, length, dtype, separator)
        self._length, self._separator = length, separator
        self._tokens = [_map(file, dtype) for file in files]
        for file, tokens in zip(files, self._tokens, strict=True):
            if separator is not None and separator > np.iinfo(tokens.dtype).max:
                raise UsageError(
                    f"from_tokens: separator={separator} cannot be among the {tokens.dtype} tokens "
                    f"of {file}. Give the end token of the tokenizer that wrote it."
                )
        counts = [(len(tokens) - 1) // length for tokens in self._tokens]
        self._starts = np.cumsum([0, *counts])
        if not len(self):
            raise UsageError(
                f"from_tokens: no file of {[str(f) for f in files]} has the {length + 1} tokens "
                f"that a window of length={length} needs. Use a shorter length."
            )

    def __reduce__(self) -> tuple[object, ...]:
        return Windows, self._arguments  # Worker processes map the files anew.

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        index = range(len(self))[index]
        file = int(self._starts.searchsorted(index, "right")) - 1
        start = (index - int(self._starts[file])) * self._length
        window = self._tokens[file][start : start + self._length + 1].astype(np.int64)
        example = {"inputs": window[:-1], "targets": window[1:].copy()}
        if self._separator is not None:
            begins, places = (
                np.append(True, window[:-2] == self._separator),
                np.arange(self._length),
            )
            example["segments"] = begins.cumsum()
            example["positions"] = places - np.maximum.accumulate(places * begins)
        return example


def _map(file: Path, dtype: DTypeLike | None) -> np.ndarray:
    if not file.is_file() or not (size := file.stat().st_size):
        raise UsageError(f"from_tokens: {file} is missing or empty. Check the path.")
    with file.open("rb") as opened:
        start = opened.read(_HEADER_BYTES)
    if what := next((what for sign, what in _NOT_TOKENS.items() if start.startswith(sign)), None):
        raise UsageError(
            f"from_tokens: {file} is {what}. Give the tokens themselves, as numpy.save writes them."
        )
    if start.startswith(b"\x93NUMPY"):
        try:
            tokens = np.load(file, mmap_mode="r")
        except (ValueError, TypeError, OverflowError, SyntaxError, tokenize.TokenError) as error:
            cause = f"cannot be mapped ({error!s:.200})"
            raise UsageError(f"from_tokens: {file} {cause}. Save it again.") from None
    elif (stated := _dtype_in_header(file, start, size)) is not None:
        tokens = np.memmap(file, stated, "r", _HEADER_BYTES)
    else:
        tokens = _map_raw(file, dtype, size)
    if tokens.ndim != 1 or tokens.dtype.kind not in "iu" or not len(tokens):
        raise UsageError(
            f"from_tokens: {file} holds {tokens.dtype} {tokens.shape}. "
            "Save one flat run of integers."
        )
    return np.asarray(tokens)


def _dtype_in_header(file: Path, start: bytes, size: int) -> np.dtype | None:
    """The tokens' dtype from an llm.c header, or None if the file has no such header."""
    header = np.frombuffer(start.ljust(_HEADER_BYTES, b"\0"), "<i4")
    magic, count = int(header[0]), int(header[2])
    # Forks of llm.c have magic numbers of their own, but keep the rest.
    dtypes = [_TOKEN_MAGIC[magic]] if magic in _TOKEN_MAGIC else _TOKEN_MAGIC.values()
    fitting = [d for d in dtypes if count > 0 and _HEADER_BYTES + count * d.itemsize == size]
    if magic not in _TOKEN_MAGIC:
        return fitting[0] if fitting and not header[3:].any() else None
    if not fitting:
        raise UsageError(
            f"from_tokens: the llm.c header of {file} promises {count} tokens of "
            f"{_TOKEN_MAGIC[magic]}, but {max(size - _HEADER_BYTES, 0)} bytes follow it. The file "
            "is empty, was cut short, or was joined to another. Write it again."
        )
    return fitting[0]


def _map_raw(file: Path, dtype: DTypeLike | None, size: int) -> np.ndarray:
    if dtype is None:
        raise UsageError(
            f"from_tokens: {file} has no header, so give its dtype. nanoGPT's is dtype='uint16'."
        )
    dtype = np.dtype(dtype)
    if size % dtype.itemsize:
        raise UsageError(
            f"from_tokens: the {size} bytes of {file} are not a whole number of {dtype} "
            "tokens. The dtype is wrong, or the file was cut short."
        )
    tokens = np.memmap(file, dtype, "r")
    first = tokens[:4096]
    # Bytes are left alone: UTF-16 text looks just like this.
    if dtype.itemsize > 1 and len(np.unique(first[::2])) > 8 and _are_high_halves(first[1::2]):
        raise UsageError(
            f"from_tokens: read as {dtype}, every second token of {file} is 0 or nearly, so it was "
            "written in a wider dtype. Give that one; or if this is right, save the tokens as .npy."
        )
    return tokens


def _are_high_halves(halves: np.ndarray) -> bool:
    """Whether these look like the upper halves of wider tokens, from a vocabulary under 2**18."""
    return bool(halves.max() < 4 and np.mean(halves == 0) > 0.75)
