"""Token files, memory-mapped and cut into windows."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from meshfit.configs.errors import UsageError

File = str | os.PathLike[str]


def from_tokens(files: File | Sequence[File], length: int, *, dtype: Any = None) -> "Windows":
    """Examples `{"inputs": ..., "targets": ...}` of `length` tokens, the targets one token later.

    A file is a 1-D `.npy`, or raw tokens of `dtype`. Windows do not overlap or cross files, and a
    file's last few tokens are left out if they do not fill one.
    """
    if not isinstance(length, int | np.integer) or length < 1:
        raise UsageError(f"from_tokens: length={length!r} must be a whole number of at least 1.")
    names = [files] if isinstance(files, str | os.PathLike) else files
    return Windows([Path(name).expanduser() for name in names], int(length), dtype)


class Windows:
    def __init__(self, files: list[Path], length: int, dtype: Any) -> None:
        self._arguments = (files, length, dtype)
        self._length = length
        self._tokens = [_map(file, dtype) for file in files]
        counts = [(len(tokens) - 1) // length for tokens in self._tokens]
        self._starts = np.cumsum([0, *counts])
        if not len(self):
            raise UsageError(
                f"from_tokens: no file of {[str(f) for f in files]} has the {length + 1} tokens "
                f"that a window of length={length} needs. Use a shorter length."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return Windows, self._arguments  # Worker processes map the files anew.

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        index = range(len(self))[index]
        file = int(self._starts.searchsorted(index, "right")) - 1
        start = (index - int(self._starts[file])) * self._length
        window = self._tokens[file][start : start + self._length + 1].astype(np.int64)
        return {"inputs": window[:-1], "targets": window[1:].copy()}


def _map(file: Path, dtype: Any) -> np.ndarray:
    if not file.is_file() or not (size := file.stat().st_size):
        raise UsageError(f"from_tokens: {file} is missing or empty. Check the path.")
    with file.open("rb") as opened:
        is_npy = opened.read(6) == b"\x93NUMPY"
    if is_npy:
        try:
            tokens = np.load(file, mmap_mode="r")
        except ValueError as error:
            raise UsageError(
                f"from_tokens: {file} cannot be mapped ({error}). Save it again."
            ) from None
    elif dtype is None:
        raise UsageError(
            f"from_tokens: {file} has no header, so give its dtype, as in dtype='uint16'."
        )
    elif size % np.dtype(dtype).itemsize:
        raise UsageError(
            f"from_tokens: the {size} bytes of {file} are not a whole number of {np.dtype(dtype)} "
            "tokens. The dtype is wrong, or the file was cut short."
        )
    else:
        tokens = np.memmap(file, dtype, "r")
    if tokens.ndim != 1 or tokens.dtype.kind not in "iu" or not len(tokens):
        raise UsageError(
            f"from_tokens: {file} holds {tokens.dtype} {tokens.shape}. "
            "Save one flat run of integers."
        )
    return np.asarray(tokens)
