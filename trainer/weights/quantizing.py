"""Quantises starting weights as they are read, and widens those of a run that was quantised.

Both are lazy. A device's slice is read a layer at a time, and extended to whole blocks, so the
result is the same under any sharding.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from meshfit.checkpoints.checksums import checksum_on_host
from meshfit.errors import UsageError
from meshfit.model.lora import Matrix
from meshfit.model.quantization import BLOCK, CODES, SCALES, Encoding, format_of
from meshfit.weights.lazy import Lazy, sliceable

Slices = tuple[slice, ...]


def as_stored(
    given: Mapping[str, Any],
    arrays: Mapping[str, jax.ShapeDtypeStruct],
    matrices: Mapping[str, Matrix],
    encodings: Mapping[str, Encoding],
) -> dict[str, Any]:
    """`given`, with each kernel in the form that the model keeps it in.

    Args:
        given: Starting weights, by path.
        arrays: The model's arrays, by path, as they would be without `quantize`.
        matrices: The axes of each linear kernel, by its path.
        encodings: Those of the quantised kernels, by path.
    """
    result = dict(given)
    for path, like in arrays.items():
        names = f"{path}/{CODES}", f"{path}/{SCALES}"
        if path not in given and given.keys() & names:
            codes, scales = (result.pop(name, None) for name in names)
            found = _encoding_of(path, codes, scales, like, matrices.get(path))
            if found == encodings.get(path):
                result |= dict(zip(names, (codes, scales), strict=True))
                continue
            result[path] = _widened(path, codes, scales, found)
        if path in encodings and path in result:
            kernel = result.pop(path)
            if (shape := tuple(np.shape(kernel))) != like.shape:
                raise UsageError(
                    f"Starting weights of the wrong shape: {path} is {shape} but the model has "
                    f"{like.shape}. Transpose it in weight_names, or leave it out in make_weights."
                )
            _verify(path, kernel, encodings[path])
            parts = quantized(kernel, encodings[path])
            result |= {f"{path}/{part}": array for part, array in parts.items()}
    return result


def quantized(kernel: Any, encoding: Encoding) -> dict[str, Lazy]:
    """The codes and the scales of a kernel. Index them with one slice for each axis."""
    kernel, axis = sliceable(kernel), encoding.axis
    layers, count = tuple(kernel.shape[:axis]), math.prod(encoding.inputs)
    inner = count // encoding.inputs[0]  # The inputs in each row of the first input axis.
    # The scales that came with codes, until they are asked for. That saves a second reading.
    scales: dict[str, np.ndarray] = {}

    def encode(index: Slices, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        first, whole = start // inner, (slice(0, n) for n in encoding.inputs[1:])
        rows = slice(first, -(-stop // inner))
        values = kernel[(*index[:axis], rows, *whole, *index[-len(encoding.outputs) :])]
        merged = encoding.with_merged_inputs(np.asarray(values, encoding.dtype))
        with np.errstate(invalid="ignore"):  # A block that is not finite keeps such a scale.
            return encoding.encode(_cut(merged, axis, start - first * inner, stop - start))

    def lazy(part: str) -> Lazy:
        shape, each = encoding.shape_of(part, layers), encoding.inputs_per_row(part)

        def read(index: Slices) -> np.ndarray:
            rows = index[axis]
            start, stop = _whole_blocks(rows.start * each, rows.stop * each, count)
            dtype = encoding.code_dtype if part == CODES else np.dtype(np.float32)
            result = np.empty([s.stop - s.start for s in index], dtype)
            for place, one in _layers(index, axis):
                key = repr((one[:axis], start, stop, one[axis + 1 :]))
                if part == CODES:
                    array, scales[key] = encode(one, start, stop)
                else:
                    array = scales.pop(key) if key in scales else encode(one, start, stop)[1]
                result[place] = _cut(array, axis, rows.start - start // each, result.shape[axis])
            return result

        return Lazy(shape, read, is_a_runs=isinstance(kernel, Lazy) and kernel.is_a_runs)

    return {part: lazy(part) for part in (CODES, SCALES)}


def _widened(path: str, codes: Lazy, scales: Lazy, encoding: Encoding) -> Lazy:
    """The values of a quantised kernel. Index them with one slice for each axis."""
    _verify(path, codes, encoding)
    _verify(path, scales, encoding)
    axis, count = encoding.axis, math.prod(encoding.inputs)
    inner, outputs = count // encoding.inputs[0], -len(encoding.outputs)

    def stored(array: Lazy, part: str, index: Slices, start: int, stop: int) -> np.ndarray:
        each, ones = encoding.inputs_per_row(part), [slice(0, 1)] * (len(encoding.inputs) - 1)
        rows = slice(start // each, -(-stop // each))
        return array[(*index[:axis], rows, *ones, *index[outputs:])]

    def read(index: Slices) -> np.ndarray:
        first, last = index[axis].start * inner, index[axis].stop * inner
        start, stop = _whole_blocks(first, last, count)
        result = np.empty([s.stop - s.start for s in index], encoding.dtype)
        for place, one in _layers(index, axis):
            parts = stored(codes, CODES, one, start, stop), stored(scales, SCALES, one, start, stop)
            values = _cut(encoding.decode(*parts, stop - start), axis, first - start, last - first)
            values = values.reshape(-1, *encoding.inputs[1:], *result.shape[outputs:])
            result[place] = values[(slice(None), *index[axis + 1 : outputs])]
        return result

    return Lazy((*codes.shape[:axis], *encoding.inputs, *encoding.outputs), read, is_a_runs=True)


def _encoding_of(
    path: str, codes: object, scales: object, like: jax.ShapeDtypeStruct, matrix: Matrix | None
) -> Encoding:
    """How a run has stored the kernel at `path`. Raises unless that suits the model's, `like`."""
    if isinstance(codes, Lazy) and isinstance(scales, Lazy) and codes.checksum and matrix:
        layers, inputs, outputs = matrix.split(like.shape)
        if format := format_of(codes.checksum[1]):
            found = Encoding(format, inputs, outputs, like.dtype)
            if [found.shape_of(x, layers) for x in (CODES, SCALES)] == [codes.shape, scales.shape]:
                return found
    raise UsageError(
        f"The starting weights have {path} quantised, in a form that does not fit the model's "
        f"{like.shape}. Give its {CODES} and {SCALES} as read_weights gives them from a run, or "
        "start from that run's export."
    )


def _verify(path: str, array: object, encoding: Encoding) -> None:
    """Checks an array from a checkpoint, which never reaches the devices as it was stored."""
    if not (isinstance(array, Lazy) and array.checksum):
        return
    total = offset = 0
    for _, index in _layers(tuple(slice(0, n) for n in array.shape), encoding.axis):
        total += checksum_on_host(layer := array[index], offset)
        offset += layer.size
    if total % 2**32 != array.checksum[0]:
        raise UsageError(
            f"The checkpoint to start from is damaged: the checksum of {path} is wrong. Set "
            "init_from to another step's folder."
        )


def _layers(index: Slices, axis: int) -> Iterator[tuple[Slices, Slices]]:
    """For each layer in `index`: its place in the result, and `index` cut down to that layer."""
    for each in itertools.product(*(enumerate(range(s.start, s.stop)) for s in index[:axis])):
        place, layer = (tuple(slice(x[i], x[i] + 1) for x in each) for i in (0, 1))
        yield place, (*layer, *index[axis:])


def _whole_blocks(start: int, stop: int, count: int) -> tuple[int, int]:
    """Extends a range of the `count` inputs to the blocks that it touches."""
    return start - start % BLOCK, min(stop + -stop % BLOCK, count)


def _cut(array: np.ndarray, axis: int, start: int, size: int) -> np.ndarray:
    return array[(slice(None),) * (array.ndim + axis) + (slice(start, start + size),)]
