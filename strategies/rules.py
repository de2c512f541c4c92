"""Which axes of an array the user wants split, from `strategy.rules` or Flax annotations."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from meshfit.configs.patterns import matches, select
from meshfit.errors import UsageError, some_of
from meshfit.strategies.contract import ArrayInfo

Rules = Sequence[tuple[str, Any]]

# The names that people give these two mesh axes.
_MESH_AXES = {"tensor": "tensor", "model": "tensor", "tp": "tensor", "data": "data", "fsdp": "data"}


def wanted_axes(array: ArrayInfo, rules: Rules) -> list[str | None]:
    """For each axis of `array`: "tensor", "data" or None. The first rule that matches wins."""
    ruled = (axes for p, axes in rules if isinstance(axes, tuple) and matches(p, array.path))
    names = next(ruled, array.annotation) or ()
    if len(names) > len(array.shape):
        names = ()
    # Aligned on the right, so that a rule also fits layers that are stacked for a scan.
    return [None] * (len(array.shape) - len(names)) + mesh_axes(names, rules)


def mesh_axes(names: Sequence[Any], rules: Rules) -> list[str | None]:
    """For each entry of an annotation: "tensor", "data" or None. No mesh axis is given twice."""
    aliases = _MESH_AXES | {name: _MESH_AXES[axis] for name, axis in rules if isinstance(axis, str)}
    axes: list[str | None] = []
    for entry in names:
        found = (aliases.get(name) for name in _names(entry))
        axes.append(max((a for a in found if a and a not in axes), default=None))
    return axes


def _names(entry: object) -> Sequence[Any]:
    return entry if isinstance(entry, tuple | list) else (entry,)


def check_rules(rules: Rules, parameters: Sequence[ArrayInfo], tensor: int) -> None:
    """Raises `UsageError` unless `strategy.rules` and `strategy.tensor` suit the parameters."""
    by_path = {array.path: array for array in parameters}
    annotated = {n for a in parameters for entry in a.annotation or () for n in _names(entry) if n}
    for pattern, axes in rules:
        names = [name for entry in _names(axes) for name in _names(entry)]
        if unknown := [name for name in names if name is not None and name not in _MESH_AXES]:
            raise UsageError(
                f"strategy.rules: {unknown[0]!r} in the rule for {pattern!r} is not a mesh axis. "
                "Use 'tensor', 'data' or None."
            )
        if isinstance(axes, str):
            if pattern not in annotated:
                raise UsageError(
                    f"strategy.rules: no parameter is annotated with {pattern!r} (found: "
                    f"{some_of(sorted(annotated)) or 'none'}). For a path pattern, give one entry "
                    f"per axis, as in ({pattern!r}, (None, 'tensor'))."
                )
            continue
        found = [by_path[path] for path in select([pattern], by_path, "strategy.rules")]
        if all(len(array.shape) < len(axes) for array in found):
            raise UsageError(
                f"strategy.rules: {axes} has more axes than {found[0].path} {found[0].shape}. "
                "Give at most one entry per axis."
            )
    wanted = ((array, wanted_axes(array, rules)) for array in parameters if tensor > 1)
    split = [(array, axes.index("tensor")) for array, axes in wanted if "tensor" in axes]
    if tensor > 1 and not split:
        raise UsageError(
            f"strategy.tensor={tensor}, but no parameter is split over 'tensor', so devices would "
            "repeat each other's work. Add strategy.rules such as "
            "(('*/up/kernel', (None, 'tensor')),), or annotate the model."
        )
    for array, axis in split:
        if array.shape[axis] % tensor and not _is_in_blocks(array, axis, by_path):
            raise UsageError(
                f"strategy.tensor={tensor} does not divide axis {axis} of {array.path} "
                f"{array.shape}. Change the width, or give that array a rule with None there."
            )


def _is_in_blocks(array: ArrayInfo, axis: int, by_path: Mapping[str, ArrayInfo]) -> bool:
    """Whether this is an input axis of a quantised kernel's codes or scales.

    Those have fewer rows than the kernel, and stay whole where the width does not divide them.
    """
    kernel = array.path.rpartition("/")[0]
    codes, scales = by_path.get(f"{kernel}/codes"), by_path.get(f"{kernel}/scales")
    if not (codes and scales and array in (codes, scales) and np.dtype(codes.dtype).kind in "iu"):
        return False
    return array.shape[axis] == 1 or codes.shape[axis:][:1] != scales.shape[axis:][:1]
