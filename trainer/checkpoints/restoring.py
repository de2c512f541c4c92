"""Restores a checkpoint straight into the wanted shardings, passing over damaged ones."""

import contextlib
import functools
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
from etils import epath

from meshfit import trees
from meshfit.checkpoints import record as records
from meshfit.checkpoints import steps
from meshfit.checkpoints.checksums import checksums
from meshfit.checkpoints.record import DamageError, Record
from meshfit.cluster import hosts
from meshfit.console import quiet_abandoned_transfers, quiet_libraries
from meshfit.errors import RunError, UsageError, is_outage, some_of
from meshfit.model.state import State
from meshfit.trees import Json, Shaped

# How TensorStore and XLA name the failures that say nothing about a file's content.
_NOT_DAMAGE = (
    *("PERMISSION_DENIED", "Permission denied", "UNAUTHENTICATED", "RESOURCE_EXHAUSTED"),
    *("UNAVAILABLE", "DEADLINE_EXCEEDED", "Too many open files", "Input/output error", "Gloo"),
)


class Target(NamedTuple):
    layout: State  # Shapes with shardings.
    config: Json  # As it would be saved, to explain a checkpoint that does not fit.


def restore_newest(root: epath.Path, target: Target, tidy: bool) -> tuple[State, Record] | None:
    """Restores the newest sound step, if any. With `tidy`, damaged newer ones are set aside."""
    listed, aside = hosts.from_lead(lambda: (steps.list_steps(root), steps.list_damaged(root)))
    damaged: dict[int, str] = {}
    for step in reversed(listed):
        try:
            restored = restore(root, step, target)
        except DamageError as error:
            damaged[step] = str(error)
            continue
        hosts.from_lead(functools.partial(_warn_of_damage, root, damaged, step, tidy))
        return restored
    if not tidy and hosts.from_lead(lambda: steps.list_steps(root)) != listed:
        return restore_newest(root, target, tidy)  # A live run pruned them as we read.
    if damaged or aside:
        reasons = [f"step {step}: {reason}" for step, reason in damaged.items()] or aside
        raise RunError(
            f"Every checkpoint in {root} is damaged ({some_of(reasons)}). Nothing was moved. "
            "Restore a copy, or choose a new workdir to start again."
        )
    return None


def _warn_of_damage(root: epath.Path, damaged: dict[int, str], used: int, tidy: bool) -> None:
    for step, reason in damaged.items():
        moved = f" It was set aside as {root / steps.set_aside(root, step)}." if tidy else ""
        warnings.warn(
            f"Checkpoint {step} is damaged: {reason}.{moved} Using step {used}.", stacklevel=1
        )


def restore(root: epath.Path, step: int, target: Target) -> tuple[State, Record]:
    folder, wanted = root / str(step), records.stored_arrays(target.layout)
    try:
        record = records.read_record(folder)
    except OSError as error:
        raise _unreadable(folder, error) from error
    if record.step != step:
        raise UsageError(f"{folder} holds step {record.step}. Rename the folder to match.")
    derived = {
        name: (source, wanted.pop(name)) for name, source in records.sources(record, wanted).items()
    }
    for name, (source, like) in derived.items():
        if name == source:
            wanted[name] = like.update(dtype=jnp.dtype(record.arrays[name]["dtype"]))
    records.refuse_other_shapes(record, wanted, target.config, folder)
    arrays, problem = {}, None
    try:
        arrays = _read_arrays(folder, wanted)
    except DamageError as error:
        problem = str(error)
    # Each host reads its own shards, so only one may have met the damage.
    if problem := next(filter(None, hosts.exchange(problem)), None):
        raise DamageError(problem)
    sums, _ = checksums(arrays)
    if wrong := [name for name, total in sums.items() if total != record.arrays[name]["checksum"]]:
        raise DamageError(f"the checksum of {some_of(wrong, 3)} is wrong")
    for name, (source, like) in derived.items():
        cast = functools.partial(jnp.array, dtype=like.dtype)  # A copy, since both are donated.
        arrays[name] = jax.jit(cast, out_shardings=like.sharding)(arrays[source])
    return records.to_state(arrays, target.layout), record


def _read_arrays(folder: epath.Path, wanted: dict[str, Shaped]) -> dict[str, jax.Array]:
    import orbax.checkpoint as ocp

    # The handler, not a Checkpointer, whose barrier would hang if only one host failed.
    with quiet_libraries(), contextlib.closing(ocp.StandardCheckpointHandler()) as handler:
        try:
            request = ocp.args.StandardRestore(records.nested(wanted))
            return trees.named(handler.restore(folder / records.STATE, args=request))
        except Exception as error:
            quiet_abandoned_transfers()
            if not _is_damage(error):
                raise _unreadable(folder, error) from error
            try:
                _open_every_file(folder)
            except OSError as cause:
                raise _unreadable(folder, cause) from error
            raise DamageError(f"Orbax cannot read it ({_first_line(error)})") from error


def _is_damage(error: BaseException | None) -> bool:
    while error:
        if isinstance(error, MemoryError | jax.errors.JaxRuntimeError | ImportError):
            return False
        if is_outage(error):
            return False
        if isinstance(error, OSError) and error.errno and not isinstance(error, FileNotFoundError):
            return False
        if any(sign in str(error) for sign in _NOT_DAMAGE):
            return False
        error = error.__cause__
    return True


def _open_every_file(folder: epath.Path) -> None:
    """Raises the true error for an unreadable file, which Orbax can report as missing."""
    with contextlib.suppress(FileNotFoundError):
        for entry in folder.iterdir():
            if entry.is_dir():
                _open_every_file(entry)
            else:
                with entry.open("rb") as file:
                    file.read(1)


def _first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]:.200}"


def _unreadable(folder: epath.Path, error: BaseException) -> RunError:
    while error.__cause__:
        error = error.__cause__
    return RunError(
        f"{folder} could not be restored: {_first_line(error)}. That is no sign of damage, so "
        "nothing was moved. Fix the cause and run again."
    )


def restore_chosen(root: epath.Path, which: int | str, target: Target) -> tuple[State, Record]:
    step = hosts.from_lead(lambda: steps.find_step(root, which))
    try:
        return restore(root, step, target)
    except DamageError as error:
        raise RunError(f"{root / str(step)} is damaged: {error}. Load another step.") from None
