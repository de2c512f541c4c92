"""Pads examples of varying length to a few fixed lengths."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from meshfit.data.fields import Fields, is_numeric, where
from meshfit.errors import UsageError
from meshfit.trees import Example


@dataclasses.dataclass(frozen=True)
class Buckets:
    """The options of `pad_to_buckets`, and the padding itself."""

    lengths: tuple[int, ...]
    fields: tuple[str, ...] | None
    value: float | Mapping[str, float]
    truncate: bool

    def sequences(self, example: Example, index: int, fields: Fields) -> dict[str, np.ndarray]:
        """The fields of one example that are to be padded."""
        place = where(fields.split, None, index)
        if not isinstance(example, Mapping):
            raise UsageError(f"{place}: pad_to_buckets needs dict examples, to add the masks to.")
        named = [*(self.fields or ()), *(self.value if isinstance(self.value, Mapping) else ())]
        if missing := [name for name in named if name not in example]:
            raise UsageError(
                f"{place}: pad_to_buckets found no field {missing[0]!r} among {list(example)}."
            )
        arrays = {n: fields.as_array(example[n], n, index) for n in self.fields or example}
        arrays = {name: x for name, x in arrays.items() if x.ndim and is_numeric(x)}
        for name, array in arrays.items():
            if f"{name}_mask" in example:
                raise UsageError(
                    f"{place}: pad_to_buckets would overwrite the field '{name}_mask'. Rename it."
                )
            if len(array) > self.lengths[-1] and not self.truncate:
                raise UsageError(
                    f"{where(fields.split, name, index)}: length {len(array)} is over the longest "
                    f"bucket, {self.lengths[-1]}. Add a longer one, or pass truncate=True."
                )
        return {name: array[: self.lengths[-1]] for name, array in arrays.items()}

    def pad(
        self, examples: Sequence[Example], sequences: Sequence[dict[str, np.ndarray]], longest: int
    ) -> list[Example]:
        length = next(n for n in self.lengths if n >= longest)
        # An empty list has no dtype of its own, and would turn its batch into floats.
        like = {name: x for arrays in sequences for name, x in arrays.items() if len(x)}
        padded = [dict(example) for example in examples]
        for example, arrays in zip(padded, sequences, strict=True):
            for name, array in arrays.items():
                template = array if len(array) else like.get(name, array)
                shape = (length, *template.shape[1:])
                example[name] = np.full(shape, self._filler(name), template.dtype)
                if len(array):
                    example[name][: len(array)] = array
                example[f"{name}_mask"] = np.arange(length) < len(array)
        return padded

    def _filler(self, name: str) -> float:
        return self.value.get(name, 0) if isinstance(self.value, Mapping) else self.value
