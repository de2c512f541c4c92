"""An independent reference for `quantize`: one output and one block at a time, in float64."""

import statistics

import numpy as np


def _nf4_levels():
    """As QLoRA defines them: 8 quantiles above zero and 7 below, scaled to end at 1."""
    quantile = np.vectorize(statistics.NormalDist().inv_cdf)
    above, below = (quantile(np.linspace(0.9677083, 0.5, n + 1)[:-1]) for n in (8, 7))
    return np.sort([*-below, 0, *above]) / above[0]


LEVELS = {"nf4": _nf4_levels(), "int8": np.arange(-127, 128) / 127}


def rounded(kernel, format, layers=0, outputs=1):
    """The values that a kernel has once it is quantised. The integers count its axes."""
    kernel = np.asarray(kernel)
    shape = int(np.prod(kernel.shape[:layers])), -1, int(np.prod(kernel.shape[-outputs:]))
    result, levels = kernel.astype(float).reshape(shape).copy(), LEVELS[format]
    for column in (column for matrix in result for column in matrix.T):
        for start in range(0, len(column), 64):
            block = column[start : start + 64]
            if scale := abs(block).max():
                block[:] = scale * levels[abs(block[:, None] / scale - levels).argmin(1)]
    return result.reshape(kernel.shape).astype(kernel.dtype)
