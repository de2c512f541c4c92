"""A run's checkpoints, and which of them outlast `checkpoint.keep`."""

import functools
import math
from collections.abc import Mapping
from typing import Any

from meshfit.checkpoints import steps
from meshfit.checkpoints.checksums import digests
from meshfit.checkpoints.record import BEST_KEY, DATA_KEY, KEPT_KEY, Record
from meshfit.checkpoints.saving import Saver
from meshfit.cluster import hosts
from meshfit.cluster.activity import Doing, doing
from meshfit.configs import roles, stored
from meshfit.console import notice
from meshfit.data.cursor import with_every_hosts_marks
from meshfit.engine import beginning
from meshfit.engine.engine import Engine
from meshfit.errors import some_of
from meshfit.loop.best import Best
from meshfit.loop.run import Run
from meshfit.store import lease


def make_saver(engine: Engine) -> Saver:
    assert engine.workdir

    @functools.cache
    def recipe() -> str | None:
        return hosts.from_lead(lambda: engine.recipe(engine.progress.origins))

    def copies_of(wanted: Mapping[str, str]) -> int:
        return 1 if beginning.can_be_made_again(engine.progress.origins, wanted, recipe()) else 2

    keep, trained = engine.config.checkpoint.keep, engine.spec.trainable
    return Saver(engine.workdir.checkpoints, keep, trained, copies_of)


def mend_frozen_weights(engine: Engine) -> None:
    """Stores again, from a state that was just restored, the copies that its run lacks."""
    progress = engine.progress
    if progress.is_saved and progress.record and progress.record.frozen:
        with make_saver(engine) as saver, doing(Doing.SAVING):
            saver.store_frozen(progress.state, progress.record)


class Saving:
    """Saves a run's steps. One that an earlier start meant to keep is never pruned."""

    def __init__(self, engine: Engine, saver: Saver, best: Best | None) -> None:
        self.saver = saver
        self._engine, self._every, self._best = engine, engine.config.checkpoint.every, best
        progress = engine.progress
        hooks, last = progress.hooks, progress.config
        # The digests of the weights that have not changed so far.
        self._frozen = (progress.record and progress.record.frozen) or digests(
            beginning.frozen_arrays(engine.spec, progress.state)
        )
        self._old_best, self._kept = hooks.get(BEST_KEY), set(hooks.get(KEPT_KEY, ()))
        if best and self._old_best:
            best.set_state(self._old_best)
            if best.step is None:
                self._kept.add(self._old_best["step"])
                notice(
                    "checkpoint.best has changed, so only steps from here on can be the best. The "
                    f"old best, {steps.describe_best(self._old_best)}, stays until you remove it."
                )
        changed = stored.differences(last, engine.snapshot.saved) if last else {}
        if progress.is_saved and any(roles.is_under(key, "model", "data") for key in changed):
            self._kept.add(progress.step)
            notice(f"Step {progress.step}, the last before this change, stays until you remove it.")
        keep = engine.config.checkpoint.keep
        is_lowered = last and keep and keep < (last["checkpoint"]["keep"] or math.inf)
        if is_lowered and (older := hosts.from_lead(lambda: steps.list_steps(saver.root))[:-keep]):
            self._kept.update(older)
            notice(
                f"checkpoint.keep={keep} applies from here on. The older steps "
                f"({some_of(older)}) stay until you remove them."
            )

    def next_step(self, run: Run) -> int | None:
        return (run.step // self._every + 1) * self._every if self._every else None

    def has_improved(self, run: Run) -> bool:
        """Whether what was logged at this step makes it the best."""
        best = self._best
        if best is None:
            return False
        # A callback may have logged it on the lead host alone.
        improved, state = hosts.from_lead(
            lambda: (best.update(run.step, run.metrics), best.get_state())
        )
        best.set_state(state)
        return bool(improved)

    def save(self, hook_states: dict[str, Any], prune: bool = True) -> None:
        engine = self._engine
        if engine.has_unsaved_state:
            progress, best = engine.progress, hook_states.get(BEST_KEY)
            if streams := (data := hook_states.get(DATA_KEY, {})).get("streams"):
                hook_states[DATA_KEY] = data | {"streams": with_every_hosts_marks(streams)}
            place = progress.step, progress.position, engine.snapshot.saved, hook_states
            record = Record(*place, frozen=self._frozen, origins=progress.origins)
            spare = {*self._kept, best and best["step"]} if prune else None
            with doing(Doing.SAVING):
                hosts.from_lead(self._prepare)
                record = self.saver.save(progress.state, record, spare)
                self._frozen = record.frozen
                engine.note_saved(record)

    def _prepare(self) -> None:
        """Flushes the log and checks the lease, both of which must come before a checkpoint."""
        assert self._engine.flush_log
        self._engine.flush_log()
        lease.require(self.saver.root)

    def get_states(self) -> dict[str, Any]:
        best = self._best.get_state() if self._best else self._old_best
        return {BEST_KEY: best, KEPT_KEY: sorted(self._kept) or None}
