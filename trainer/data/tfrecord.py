"""Random access to the TFRecord files of a TFDS split, without TensorFlow."""

import array
import struct
from collections.abc import Sequence
from typing import Any

import google_crc32c
import numpy as np
from etils import epath

from meshfit.errors import UsageError
from meshfit.trees import Example

# A record is its length (8 bytes), a checksum (4), the data and another checksum (4).
_HEAD, _TAIL = 12, 4


class Records:
    """The examples of a TFDS split. Each file is indexed when first read, at 8 bytes a record."""

    def __init__(self, instructions: Sequence[Any], features: Any) -> None:
        self._instructions = list(instructions)
        self._features = features
        self._starts = np.cumsum([0, *(instruction.take for instruction in instructions)])
        self._offsets: dict[str, Sequence[int]] = {}

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> Example:
        index = range(len(self))[index]
        part = int(self._starts.searchsorted(index, "right")) - 1
        instruction = self._instructions[part]
        name = instruction.filename
        if name not in self._offsets:
            self._offsets[name] = _index(name, instruction.examples_in_shard)
        record = instruction.skip + index - int(self._starts[part])
        start, end = self._offsets[name][record : record + 2]
        with epath.Path(name).open("rb") as file:
            file.seek(start + _HEAD)
            data, stored = file.read(end - start - _HEAD - _TAIL), file.read(_TAIL)
        if checksum(data) != stored:
            raise UsageError(
                f"Record {record} of {name} does not match its checksum. The file is damaged: "
                "copy or prepare the dataset again."
            )
        return self._features.deserialize_example_np(data)


def checksum(data: bytes) -> bytes:
    """The masked CRC-32C that TFRecord files store."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32)


def _index(name: str, count: int) -> Sequence[int]:
    path, offsets = epath.Path(name), array.array("q", [0])
    size = path.stat().length
    with path.open("rb") as file:
        while offsets[-1] + _HEAD <= size:
            file.seek(offsets[-1])
            (length,) = struct.unpack("<Q", file.read(8))
            offsets.append(offsets[-1] + _HEAD + min(length, size) + _TAIL)
    if offsets[-1] != size or len(offsets) != count + 1:
        raise UsageError(
            f"{name} does not hold the {count} records that its dataset lists. It is cut short or "
            "damaged: copy or prepare the dataset again."
        )
    return offsets
