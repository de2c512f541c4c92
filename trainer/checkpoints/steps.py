"""The step folders under `checkpoints/`: listing, finding, pruning, setting aside."""

import contextlib
import itertools
import re
from collections.abc import Collection

from etils import epath

from meshfit.checkpoints.record import BEST_KEY, RECORD, STATE, DamageError, Record, read_record
from meshfit.errors import UsageError, some_of
from meshfit.store import absolute, store_of
from meshfit.store.bucket import ORBAX_COMMITTED, ORBAX_METADATA
from meshfit.trees import Json

_OURS = {STATE, RECORD, ORBAX_METADATA, ORBAX_COMMITTED}
# The name of a copy of the frozen weights: which weights, and a number if it is not the first.
FROZEN = r"frozen-[0-9a-f]{12}(?:-\d+)?"
_SAVED = rf"\d+|{FROZEN}"


def _names(folder: epath.Path) -> set[str]:
    return store_of(folder).names(folder)


def _numbered(root: epath.Path) -> list[int]:
    """The steps that have a folder, finished or not. A folder of foreign files is no step."""
    numbers = (int(n) for n in store_of(root).folders(root) if re.fullmatch(r"0|[1-9][0-9]*", n))
    folders = {n: _names(root / str(n)) for n in numbers}
    return sorted(n for n, inside in folders.items() if not inside or inside & _OURS)


def list_steps(root: epath.Path) -> list[int]:
    return [step for step in _numbered(root) if not store_of(root).is_unfinished(root / str(step))]


def list_damaged(root: epath.Path) -> list[str]:
    return sorted(name for name in _names(root) if re.fullmatch(r"damaged-\d+(-\d+)?", name))


def set_aside(root: epath.Path, step: int | str) -> str:
    names = (f"damaged-{step}-{n}" if n > 1 else f"damaged-{step}" for n in itertools.count(1))
    name = next(name for name in names if name not in _names(root))
    store_of(root).move_step(root / str(step), root / name)
    return name


def is_leftover(name: str) -> bool:
    """Whether a folder's name is that of a save or a prune in progress."""
    return bool(re.fullmatch(rf"({_SAVED})\.orbax-checkpoint-tmp.*|pruning-({_SAVED})", name))


def clear_leftovers(root: epath.Path) -> None:
    """Removes what a killed save or prune left. Call it only with the lock held."""
    saved = [*map(str, _numbered(root)), *(n for n in _names(root) if re.fullmatch(FROZEN, n))]
    unfinished = [name for name in saved if store_of(root).is_unfinished(root / name)]
    for name in [*filter(is_leftover, _names(root)), *unfinished]:
        store_of(root).remove_folder(root / name)


def prune(root: epath.Path, keep: int | None, spare: Collection[int | None]) -> None:
    for step in list_steps(root)[:-keep] if keep else ():
        folder = root / str(step)
        if step not in spare and not _names(folder) - _OURS:
            store_of(root).remove_step(folder)


def newest_record(root: epath.Path) -> Record | None:
    """The record of the newest step that has a sound one."""
    listed = list_steps(root)
    for step in reversed(listed):
        with contextlib.suppress(DamageError):
            return read_record(root / str(step))
    return None if list_steps(root) == listed else newest_record(root)  # A live run has pruned.


def read_best(root: epath.Path) -> Json | None:
    """The best step's `metric`, `value` and `step`."""
    return record.hooks.get(BEST_KEY) if (record := newest_record(root)) else None


def describe_best(best: Json) -> str:
    split, name, _ = best["metric"]
    return f"{split}/{name} {best['value']:.4g} at step {best['step']}"


def locate(path: str) -> tuple[epath.Path, str]:
    """Splits the path of a run, or of one of its checkpoints, into (workdir, step or "latest")."""
    given = epath.Path(path)
    if given.parent.name == "checkpoints" and re.fullmatch(r"\d+|best|latest", given.name):
        return absolute(given.parent.parent), given.name
    return absolute(path), "latest"


def find_step(root: epath.Path, which: int | str) -> int:
    """Resolves `which`, a number or "best", to a step that exists."""
    if which == "best":
        if not (best := read_best(root)):
            raise UsageError(
                f"{root} has no best step. Train with checkpoint.best set to a metric."
            )
        which = best["step"]
    listed = list_steps(root)
    if not str(which).isdigit() or int(which) not in listed:
        raise UsageError(
            f"{root} has no step {which!r}. Use 'latest', 'best' or one of: {some_of(listed, 20)}."
        )
    return int(which)
