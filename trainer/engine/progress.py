"""Where a run stands, and how that is restored, forked or moved to other devices."""

import dataclasses
import uuid
import weakref

import jax
import numpy as np

from meshfit import trees
from meshfit.checkpoints import restoring, steps
from meshfit.checkpoints.record import BEST_KEY, KEPT_KEY, Record
from meshfit.checkpoints.restoring import Target
from meshfit.checkpoints.workdir import Workdir
from meshfit.cluster import hosts
from meshfit.console import notice
from meshfit.engine.snapshot import Snapshot
from meshfit.errors import UsageError, some_of
from meshfit.model.state import State
from meshfit.step import spikes
from meshfit.step.program import Program
from meshfit.trees import Batch, Json


@dataclasses.dataclass(frozen=True)
class Progress:
    state: State
    program: weakref.ref[Program]  # That laid the state out.
    workdir: Workdir | None  # Of the run that this is part of.
    step: int = 0
    position: int = 0  # Examples consumed.
    hooks: Json = dataclasses.field(default_factory=dict)
    is_saved: bool = False
    config: Json | None = None  # As saved, that of the last step.
    origins: Json = dataclasses.field(default_factory=dict)  # See `beginning.py`.
    record: Record | None = None  # Of the last checkpoint that was restored or saved.
    parent: Workdir | None = None  # The run that it was forked from, until it takes a step.
    log: list[Json] = dataclasses.field(default_factory=list)  # Without a workdir.
    identity: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)  # Without one too.
    source: object = None  # What an untrained state was made from, to compare.
    bad_batch: Batch = None  # The next step's, if it stopped a loop of the user's own.

    @property
    def is_lost(self) -> bool:
        """Whether a step that failed has taken the state's memory."""
        return self.state.step.is_deleted()


def fork(program: Program, snapshot: Snapshot, target: Target) -> Progress:
    """The progress of a new run that goes on from `resume_from`, which is only read."""
    path, which = steps.locate(given := snapshot.config.resume_from)
    parent = Workdir(path)
    if not hosts.from_lead(lambda: steps.list_steps(parent.checkpoints)):
        raise UsageError(
            f"resume_from={given!r} has no checkpoint. Give a run's workdir, or "
            "WORKDIR/checkpoints/STEP. For weights alone, use init_from."
        )
    found = restore(program, target, parent, which, for_training=False)
    assert found
    # Those steps are the other run's.
    hooks = {key: x for key, x in found.hooks.items() if key not in (BEST_KEY, KEPT_KEY)}
    return dataclasses.replace(
        found, workdir=snapshot.workdir, hooks=hooks, is_saved=False, parent=parent
    )


def restore(
    program: Program, target: Target, workdir: Workdir, which: int | str | None, for_training: bool
) -> Progress | None:
    """Restores the step `which`: "latest", "best" or a number. None is the latest, if any."""
    root = workdir.checkpoints
    if which in (None, "latest"):
        found = restoring.restore_newest(root, target, for_training)
    else:
        found = restoring.restore_chosen(root, which, target)
    if which == "best" and (best := hosts.from_lead(lambda: steps.read_best(root))):
        notice(f"The best is {steps.describe_best(best)}.")
    if found is None:
        if which is not None:
            raise UsageError(f"{workdir.path} has no checkpoint yet. Train it first.")
        return None
    state, record = found
    place = record.step, record.position, record.hooks
    return Progress(
        state, weakref.ref(program), workdir, *place, True, record.config, record.origins, record
    )


def moved(progress: Progress, program: Program) -> Progress:
    """`progress`, with its state moved into `program`'s layout."""
    if progress.program() is program:
        return progress
    old, new = (
        {name: (x.shape, x.dtype) for name, x in trees.named(state).items()}
        for state in (progress.state, program.layout)
    )
    differing = (name for name in old | new if old.get(name) != new.get(name))
    if changed := [name for name in differing if not spikes.is_history(name)]:
        raise UsageError(
            f"The config now gives other arrays than this trainer holds: {some_of(changed)}. "
            "Undo the change, or make a new trainer."
        )
    arrays = trees.named(progress.state)
    arrays |= {name: program.replicate(np.zeros(*new[name])) for name in new.keys() - old.keys()}
    state = trees.map_named(
        lambda n, like: jax.device_put(arrays[n], like.sharding), program.layout
    )
    return dataclasses.replace(progress, state=state, program=weakref.ref(program))
