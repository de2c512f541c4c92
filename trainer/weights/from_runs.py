"""Reads the model of another run's checkpoint, as evaluation sees it, for `init_from`."""

import contextlib
import functools
from collections.abc import Iterator

import numpy as np
from etils import epath

from meshfit.checkpoints import frozen, steps
from meshfit.checkpoints import record as records
from meshfit.checkpoints.checksums import checksum_on_host
from meshfit.checkpoints.record import DamageError, Record
from meshfit.cluster import hosts
from meshfit.configs.roles import lora_scale
from meshfit.errors import UsageError
from meshfit.store import absolute, store_of
from meshfit.weights import hub
from meshfit.weights.lazy import Index, Lazy


class PrunedError(UsageError):
    """A step was removed while it was read, by a run that is still training."""


def step_at(path: epath.PathLike) -> epath.Path | None:
    """The step's folder that `path` stands for, if it is a run or one of a run's checkpoints."""
    if str(path).startswith(hub.SCHEME):
        return None
    found = absolute(path)
    if (found.parent.name, found.name) == ("checkpoints", "best") and not found.exists():
        return found.parent / str(steps.find_step(found.parent, "best"))
    if (found / "checkpoints").exists():
        if not (listed := steps.list_steps(found / "checkpoints")):
            raise UsageError(f"{found} has no checkpoint to start from. Train it first.")
        return found / "checkpoints" / str(listed[-1])
    # Not resolved, since a step that is a link has its frozen weights beside the link.
    step = absolute(epath.Path(path).parent) / epath.Path(path).name
    return (step if step.name.isdigit() else found) if (found / records.RECORD).exists() else None


def agreed_step_at(path: epath.PathLike) -> epath.Path | None:
    """`step_at`, with one answer for all hosts when they are making a run's first state."""
    if hub.memory.get() is None:
        return step_at(path)
    found = hosts.from_lead(lambda: str(step_at(path) or ""))
    return epath.Path(found) if found else None


@contextlib.contextmanager
def _explained(step: epath.Path) -> Iterator[None]:
    try:
        yield
    except DamageError as error:
        if not step.exists() or store_of(step).is_unfinished(step):
            raise PrunedError(
                f"{step} was pruned as it was read. Start from a step that its run keeps, such as "
                "checkpoints/best, or from a copy."
            ) from None
        raise UsageError(f"{step} is damaged: {error}. Start from another step's folder.") from None


def read_step(step: epath.Path) -> dict[str, Lazy]:
    with _explained(step):
        record = records.read_record(step)
        copy = _frozen_copy(step, record) if record.frozen else step

    def read(name: str, index: Index = ...) -> np.ndarray:
        with _explained(step):
            return records.read_slice(copy if name in record.frozen else step, name, index)

    @functools.lru_cache(maxsize=3)
    def read_checked(name: str) -> np.ndarray:
        with _explained(step):
            if checksum_on_host(array := read(name)) != record.arrays[name]["checksum"]:
                raise DamageError(f"the checksum of {name} is wrong")
        return array

    def between(live: str, other: str, weight: str, index: Index) -> np.ndarray:
        y, z, b1 = map(read_checked, (live, other, weight))
        return ((y[index] - (1 - b1) * z[index]) / b1).astype(y.dtype)

    def lazy(name: str, *sources: str) -> Lazy:
        about, scale = record.arrays[name], lora_scale(record.config.get("lora", {}))
        reader = functools.partial(between if sources else read, name, *sources)
        checksum = None if sources else (about["checksum"], about["dtype"])
        return Lazy(tuple(about["shape"]), reader, checksum, scale, is_a_runs=True)

    def section(field: str) -> dict[str, Lazy]:
        held = (n for n, x in record.arrays.items() if n.startswith(field) and all(x["shape"]))
        return {name.removeprefix(field): lazy(name) for name in held}

    arrays = section("params/") | section("variables/")
    arrays |= {path: lazy(f"params/{path}", *pair) for path, pair in _schedule_free(record).items()}
    return arrays | section("ema/") | section("ema_variables/")


def _frozen_copy(step: epath.Path, record: Record) -> epath.Path:
    if not (copies := frozen.copies(step, record)):
        raise DamageError(f"its frozen weights, {frozen.name_of(record)}, are not beside it")
    return next((x for x in copies[:-1] if not frozen.find_damage(x, record)), copies[-1])


def _schedule_free(record: Record) -> dict[str, tuple[str, str]]:
    """For each parameter that a schedule-free optimizer trains, the names of its `z` and `b1`."""
    ending = "/weight_sum"
    parts = [name.removesuffix(ending) for name in record.arrays if name.endswith(ending)]
    return {
        name.removeprefix(f"{part}/z/"): (name, f"{part}/b1")
        for part in parts
        if part.startswith("opt_state") and f"{part}/b1" in record.arrays
        for name, about in record.arrays.items()
        if name.startswith(f"{part}/z/") and all(about["shape"])
    }
