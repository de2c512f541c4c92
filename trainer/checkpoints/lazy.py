"""An array in a file, of which only the slices that are asked for are read."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class Lazy:
    shape: tuple[int, ...]
    read: Callable[[Any], np.ndarray]
    # Set for an array from a checkpoint, with the dtype that it was computed in.
    checksum: tuple[int, str] | None = None

    def __getitem__(self, index: Any) -> np.ndarray:
        return self.read(index)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.read(tuple(slice(0, n) for n in self.shape)), dtype)
