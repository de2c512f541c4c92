"""The fields that `predict` returns beside its outputs. They never go to a device."""

import base64
import pickle
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from meshfit.cluster import hosts
from meshfit.data.fields import field_names, is_numeric, where
from meshfit.data.mixtures import Drawn
from meshfit.data.sources import Source
from meshfit.data.texts import Texts
from meshfit.errors import UsageError, suggest
from meshfit.trees import Example

# Each kept field's values, one for each example.
Kept: TypeAlias = dict[str, list[object]]
_ABSENT = object()


def kept_fields(
    names: Sequence[str], source: Source, split: str, index: int, raw: Example, example: Example
) -> list[object]:
    """An example's named fields, as its source has them, or else as transforms made them."""
    while isinstance(raw, Drawn):
        raw = raw.example
    forms = [raw, example]
    if isinstance(source.raw, Texts):
        forms.insert(0, source.raw.original(index))
    values = []
    for name in names:
        found = [x for form in forms if (x := _field(form, name)) is not _ABSENT]
        if not found:
            known = {name for form in forms for name in field_names(form) if name}
            raise UsageError(
                f"{where(split, None, index)} has no field {name!r} to keep. {suggest(name, known)}"
            )
        values.append(found[0])
    return values


def _field(example: Example, path: str) -> object:
    if isinstance(example, Mapping):
        fields = {str(key): x for key, x in example.items()}
    elif isinstance(example, tuple | list):
        fields = {str(place): x for place, x in enumerate(example)}
        fields |= zip(getattr(example, "_fields", ()), example, strict=False)
    else:
        return _ABSENT
    first, _, rest = path.partition("/")
    return fields[path] if path in fields else _field(fields.get(first), rest)


def gathered(names: Sequence[str], own: dict[int, list[object]], channel: hosts.Channel) -> Kept:
    """The kept fields of a whole batch, from those of each host's `own` rows."""
    if hosts.count() > 1:
        parts = channel.exchange(base64.b64encode(pickle.dumps(own)).decode())
        own = {row: x for part in parts for row, x in pickle.loads(base64.b64decode(part)).items()}
    return {name: [own[row][i] for row in sorted(own)] for i, name in enumerate(names)}


def as_array(values: list[Any]) -> np.ndarray:
    """Kept values as an array of numbers or dates if that changes none, and else of objects."""
    if len(set(map(type, values))) == 1 and not isinstance(values[0], str | bytes):
        try:
            array = np.array(values)
        except (ValueError, TypeError):
            array = np.empty(0, object)
        if isinstance(values[0], int) and array.dtype.kind == "f" and min(values) >= 0:
            array = np.array(values, np.uint64)
        is_rounded = (
            array.dtype.kind == "f"
            and isinstance(values[0], int | list)
            and array.tolist() != values
        )
        if (is_numeric(array) or array.dtype.kind in "mM") and not is_rounded:
            return array
    return np.fromiter(values, object, len(values))
