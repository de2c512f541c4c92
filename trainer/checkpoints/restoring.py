"""Restores a checkpoint straight into the wanted shardings, passing over damaged ones."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
from etils import epath

from meshfit import trees
from meshfit.checkpoints import frozen, steps
from meshfit.checkpoints import record as records
from meshfit.checkpoints.checksums import checksums, digests
from meshfit.checkpoints.record import DamageError, Record
from meshfit.cluster import hosts
from meshfit.configs import roles
from meshfit.console import notice, quiet_abandoned_transfers, quiet_libraries
from meshfit.errors import RunError, UsageError, some_of
from meshfit.model.state import State
from meshfit.step.migration import Migration
from meshfit.step.phases import PhaseSpec
from meshfit.trees import Json, Shaped


class Target(NamedTuple):
    """The state that a checkpoint is to be restored as."""

    layout: State  # Shapes with shardings.
    phases: Sequence[PhaseSpec]
    config: Json  # As it would be saved, to explain a checkpoint that does not fit.
    is_training: bool
    # Makes the starting state again, for its frozen weights.
    remake: Callable[[], State]


def restore_newest(
    root: epath.Path, target: Target, for_training: bool
) -> tuple[State, Record] | None:
    """Restores the newest sound step, if any. `for_training` sets damaged newer ones aside."""
    listed, aside = hosts.from_lead(lambda: (steps.list_steps(root), steps.list_damaged(root)))
    damaged: dict[int, str] = {}
    for step in reversed(listed):
        try:
            restored = restore(root, step, target)
        except DamageError as error:
            damaged[step] = str(error)
            continue
        hosts.from_lead(functools.partial(_warn_of_damage, root, damaged, step, for_training))
        return restored
    if not for_training and hosts.from_lead(lambda: steps.list_steps(root)) != listed:
        return restore_newest(root, target, for_training)  # A live run pruned them as we read.
    if damaged or aside:
        reasons = [f"step {step}: {reason}" for step, reason in damaged.items()] or aside
        raise RunError(
            f"Every checkpoint in {root} is damaged ({some_of(reasons)}). Nothing was moved. "
            "Restore a copy, or choose a new workdir to start again."
        )
    return None


def _warn_of_damage(
    root: epath.Path, damaged: dict[int, str], used: int, for_training: bool
) -> None:
    for step, reason in damaged.items():
        moved = (
            f" It was set aside as {root / steps.set_aside(root, step)}." if for_training else ""
        )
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
    options = record.config["optimizer"], target.config["optimizer"]
    migration = Migration(wanted, record.arrays, *options, target.phases)
    kept = {name: about for name, about in record.arrays.items() if name not in migration.to_drop}
    wanted = migration.to_read
    records.refuse_other_shapes(
        dataclasses.replace(record, arrays=kept), wanted, target.config, folder
    )
    roles.refuse_misreading(record.config, target.config, folder, target.is_training)
    shared = {name: wanted.pop(name) for name in record.frozen}
    arrays = _read_frozen(folder, shared, record, target) if shared else {}
    arrays |= _read_checked(folder, wanted, record)
    if migration.restarted:
        notice(migration.describe())
    return records.to_state(migration.finish(arrays), target.layout), record


def _read_frozen(
    step: epath.Path, wanted: Mapping[str, Shaped], record: Record, target: Target
) -> dict[str, jax.Array]:
    """From the first sound copy, or else made again. Older steps would need the same weights."""
    problems = []
    for copy in map(epath.Path, hosts.from_lead(lambda: [*map(str, frozen.copies(step, record))])):
        try:
            arrays = _read_checked(copy, wanted, record)
            if hosts.is_lead():
                frozen.note_sound(copy)
            return arrays
        except DamageError as error:
            frozen.note_damaged(copy)
            problems.append(f"{copy} is damaged: {error}")
    if not hosts.from_lead(step.exists):
        raise DamageError("it was pruned as it was read")
    problem = "; ".join(problems) or f"{step.parent / frozen.name_of(record)} is missing"
    try:
        remade = records.stored_arrays(target.remake())
        arrays = {name: remade[name] for name in wanted}
        cause = "" if digests(arrays) == record.frozen else "those are no longer the same"
    except UsageError as error:
        cause = str(error).rstrip(".")
    if cause:
        raise RunError(
            f"{step} needs the run's frozen weights, but {problem}. They cannot be made again from "
            f"the starting weights: {cause}. Nothing was moved. Bring back either of them."
        )
    if hosts.is_lead():
        warnings.warn(f"{problem}. Using the starting weights, which match.", stacklevel=1)
    return arrays


def _read_checked(
    folder: epath.Path, wanted: Mapping[str, Shaped], record: Record
) -> dict[str, jax.Array]:
    # Each host reads its own shards, so only one may meet the damage.
    with hosts.raising_together(DamageError):
        arrays = _read_arrays(folder, wanted)
    with hosts.raising_together(DamageError):
        sums, _ = checksums(arrays)
        if wrong := [name for name in sums if sums[name] != record.arrays[name]["checksum"]]:
            raise DamageError(f"the checksum of {some_of(wrong, 3)} is wrong")
    return arrays


def _read_arrays(folder: epath.Path, wanted: Mapping[str, Shaped]) -> dict[str, jax.Array]:
    import orbax.checkpoint as ocp

    # The handler, not a Checkpointer, whose barrier would hang if only one host failed.
    with quiet_libraries(), contextlib.closing(ocp.PyTreeCheckpointHandler()) as handler:
        try:
            like = records.nested(wanted)
            how = ocp.checkpoint_utils.construct_restore_args(like)
            # Partial, since a migration leaves some arrays behind.
            request = ocp.args.PyTreeRestore(like, how, partial_restore=True)
            return trees.named(handler.restore(folder / records.STATE, args=request))
        except Exception as error:
            quiet_abandoned_transfers()
            if not records.is_damage(error):
                raise _unreadable(folder, error) from error
            try:
                _open_every_file(folder)
            except OSError as cause:
                raise _unreadable(folder, cause) from error
            raise DamageError(f"Orbax cannot read it ({_first_line(error)})") from error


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
