"""Holds a trainer's state, and is alone in changing it."""

import contextlib
import copy
import dataclasses
import math
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
from ml_collections import ConfigDict

from meshfit.checkpoints import steps
from meshfit.checkpoints.lines import read_lines
from meshfit.checkpoints.record import DATA_KEY
from meshfit.checkpoints.workdir import Workdir
from meshfit.cluster import compile_cache, hosts
from meshfit.console import notice
from meshfit.data.splits import Splits
from meshfit.engine import progress as progresses
from meshfit.engine.build import Build
from meshfit.engine.explaining import explained
from meshfit.engine.progress import Progress
from meshfit.engine.snapshot import Snapshot
from meshfit.engine.watch import Watch, is_inside_a_method
from meshfit.errors import UsageError, some_of
from meshfit.planning import auto
from meshfit.planning.planner import Subject
from meshfit.step.program import Program
from meshfit.step.reports import Report

# The engine that was last made from each config, or trained on it, by the config's id.
_owners: weakref.WeakValueDictionary[int, "Engine"] = weakref.WeakValueDictionary()


class Engine:
    """`trainer` is any object with a `config` and the methods that users override."""

    def __init__(self, trainer: Any) -> None:
        # Weak, so that dropping the trainer frees the devices at once.
        self._trainer = weakref.ref(trainer)
        # Set on a read-only trainer: "latest", "best" or a step.
        self.loaded_step: int | str | None = None
        # Called before each batch of a pass over a split. It may raise, to give the pass up.
        self.between_batches: Callable[[], None] | None = None
        self.flush_log: Callable[[], None] | None = None
        self._is_fitting = False
        self._progress: Progress | None = None
        self._noticed: set[str] = set()
        self._splits: Splits | None = None
        self._data_methods = Watch(trainer)
        self.snapshot = Snapshot.of(trainer.config)
        self.build = self._new_build()
        self._claim(trainer.config)
        compile_cache.turn_off_if_unsafe()

    # Taking in changes.

    def _claim(self, config: ConfigDict) -> None:
        """In a sweep that edits one config for each new trainer, the edits are the newest one's."""
        if (last := _owners.get(id(config))) and last is not self:
            last._ceded = config
            last.build.methods.config = last._data_methods.config = last.config
        self._ceded: ConfigDict | None = None
        _owners[id(config)] = self

    def refresh(self, *, for_training: bool = False, together: bool = True) -> None:
        """Drops whatever is stale. Every public entry begins here.

        `together` says that all hosts are making this call, and so can agree on what to drop.
        """
        trainer = self._trainer()
        assert trainer is not None
        if self._is_fitting or is_inside_a_method(trainer):
            return
        if trainer.config is self._ceded and not for_training:
            return
        # What was traced meanwhile read a copy of the config, so its reads say nothing of this one.
        had_ceded = self._ceded is not None
        if for_training or had_ceded:
            self._claim(trainer.config)
            self.build.methods.config = self._data_methods.config = None
        before, changed = self.snapshot, self.snapshot.changed_keys(trainer.config)
        if changed:
            self.snapshot = Snapshot.of(trainer.config)
        is_data_stale = any(key.startswith("data.") for key in changed)
        is_stale = not all(map(before.is_harmless, changed)) or (had_ceded and bool(changed))
        if together or hosts.count() == 1:
            own = [bool(watch.changed()) for watch in (self._data_methods, self.build.methods)]
            answers = hosts.exchange(own)
            is_data_stale |= any(answer[0] for answer in answers)
            is_stale |= any(answer[1] for answer in answers)
        if is_data_stale:
            if self._splits and self._progress and self._progress.step:
                why = some_of(self._data_methods.changed(), 4) or "the config"
                notice(f"make_data will be called again, after a change in {why}.")
            self._splits, self._data_methods = None, Watch(trainer)
        elif self._splits and self._splits.were_replaced:
            self._splits, is_data_stale = Splits(self._splits.data, self._noticed), True
        builds_on_data = "data" in self.build.methods.attributes or not (
            self.config.epochs is None or before.is_harmless("epochs")
        )
        if is_stale or (is_data_stale and builds_on_data):
            self.build = self._new_build()
            if self._progress and (self._progress.parent or not self._progress.step):
                self._progress = None  # Nothing is lost, and the seed or init_from may be new.
        if "workdir" in changed or for_training:
            self._follow_workdir(for_training)

    def _new_build(self) -> Build:
        engine = weakref.proxy(self)
        return Build(
            self.snapshot,
            Watch(self._trainer()),
            lambda: engine.total_steps(),
            lambda: auto.choose_layout(
                engine.subject, engine.snapshot.saved, engine.devices, engine.last_start()
            ),
        )

    def _follow_workdir(self, for_training: bool) -> None:
        """Another directory is another run. But training that had none yet is given this one."""
        held, workdir = self._progress, self.workdir
        if held is None or held.workdir == workdir:
            return
        is_a_run = workdir and hosts.from_lead(lambda: steps.list_steps(workdir.checkpoints))
        if is_a_run or (for_training and held.workdir):
            self._progress = None
        elif for_training:
            self._progress = dataclasses.replace(held, workdir=workdir)

    @contextlib.contextmanager
    def fitting(self) -> Iterator[None]:
        """Around a run, during which nothing is rebuilt."""
        if self.loaded_step is not None:
            raise UsageError(
                "A trainer from load() is read-only. To train on, make one from a config."
            )
        if self._is_fitting:
            raise UsageError("fit() is already running on this trainer. Let it finish first.")
        self.refresh(for_training=True)
        self._is_fitting = True
        try:
            with self.reading_data():
                yield
        finally:
            self._is_fitting = False

    @contextlib.contextmanager
    def reading_data(self) -> Iterator[None]:
        """What a source changes as it is read is no reason to make the data again."""
        try:
            yield
        finally:
            self._data_methods.absorb()

    # What is built.

    @property
    def config(self) -> ConfigDict:
        return self.snapshot.config

    @property
    def workdir(self) -> Workdir | None:
        return self.snapshot.workdir

    @property
    def devices(self) -> list[Any]:
        return self.snapshot.devices

    @property
    def program(self) -> Program:
        with self.working():
            return self.build.program

    @property
    def splits(self) -> Splits:
        if self._splits is None:
            # `make_model` may be the first to ask, under a trace that the data must stay out of.
            with jax.core.eval_context():
                try:
                    self._splits = Splits(self._data_methods.make_data(), self._noticed)
                except FileNotFoundError as error:
                    raise UsageError(f"make_data needs a file that is missing: {error}") from error
            self._data_methods.pass_over(*self._splits.read_live)
        return self._splits

    @property
    def any_splits(self) -> Splits:
        """There are none if the trainer, whose user feeds it, has no `make_data`."""
        return self.splits if self._data_methods.overrides("make_data") else Splits({}, set())

    def open_split(self, split: Any) -> Any:
        """A split, given by name or as a source."""
        if isinstance(split, str):
            return self.splits[split]
        return Splits.unnamed(split, self._noticed)

    def example(self, split: str = "train") -> Any:
        """The shapes of one example."""
        with self.reading_data():
            return self.splits.example(split, self.config, self.devices)

    def subject(self) -> Subject:
        example = self.example()
        with self.working():
            analysis, facts = self.build.analysis, self.build.analysis.survey(example)
        source = self.splits["train"][0]
        return Subject(
            self.build.recipe, analysis, self.config, self.devices, source, example, facts
        )

    def last_start(self) -> dict[str, Any]:
        workdir = (self._progress and self._progress.parent) or self.workdir
        return workdir.last_start() if workdir else {}

    def history(self) -> list[dict[str, Any]]:
        if self.workdir is None:
            return copy.deepcopy(self._progress.log) if self._progress else []
        if self.flush_log:
            self.flush_log()
        return read_lines(self.workdir.metrics)

    def total_steps(self) -> int:
        if self.config.epochs is None:
            return self.config.steps
        source = self.splits["train"][0]
        if source.is_stream or source.mixture:
            kind = "a stream" if source.is_stream else "a mixture"
            raise UsageError(f"epochs needs a length, but the 'train' split is {kind}. Set steps.")
        # From where the run stands, in case an earlier part had another batch size.
        held = self._progress
        step, position = (held.step, held.position) if held else (0, 0)
        left = round(self.config.epochs * len(source.raw)) - position
        return step + math.ceil(left / self.config.batch_size)

    def working(self) -> contextlib.AbstractContextManager[None]:
        """Around anything that traces or runs the user's code."""
        return explained(self.config)

    # The state, the step and the position.

    @property
    def progress(self) -> Progress:
        held = self._progress
        if held and held.program() is self.program and not held.is_lost:
            return held
        return self.open(tidy=False)

    @property
    def step(self) -> int:
        """Cheap during a run, and still known if a failed step has taken the state."""
        return (self._progress or self.progress).step

    @property
    def has_unsaved_state(self) -> bool:
        held = self._progress
        return held is not None and not (held.is_saved or held.is_lost)

    def open(self, tidy: bool) -> Progress:
        """Restores or creates the state, unless the one in hand is the newest."""
        program, held, workdir = self.program, self._progress, self.workdir
        if held and held.is_lost:
            self._progress = held = None
            back = "the last checkpoint" if workdir else "the start, as workdir is None"
            warnings.warn(
                f"A step was cut short and took the state with it. Going back to {back}.",
                stacklevel=1,
            )
        if held and workdir and tidy:
            listed = hosts.from_lead(lambda: steps.list_steps(workdir.checkpoints))
            held = dataclasses.replace(held, is_saved=held.step in listed)
            if listed and listed[-1] > held.step:
                self._progress = held = None
        with self.working():
            if held:
                held = progresses.moved(held, program)
            elif workdir:
                held = progresses.restore(program, self.snapshot, workdir, self.loaded_step, tidy)
            if not held and self.config.resume_from:
                held = progresses.fork(program, self.snapshot)
            weights = self.build.assembly.starting_weights
            self._progress = held or progresses.create(program, weights(program.layout), workdir)
        return self._progress

    def take_steps(self, block: Any, ends: jax.Array | None, count: int) -> Report:
        """Sends the `count` steps between `ends` of a block to the devices, and does not wait."""
        assert self._progress
        state, report = self.build.program.trainer(block)(self._progress.state, block, ends)
        self._move_on(count, state)
        return report

    def take_back(self, count: int) -> None:
        """Uncounts the last steps, which the guard halted and so changed nothing."""
        state = jax.block_until_ready(self.progress.state)
        self._move_on(-count, dataclasses.replace(state, halted=self.program.replicate(False)))

    def _move_on(self, count: int, state: Any) -> None:
        held = self._progress
        assert held
        position = held.position + count * self.config.batch_size
        self._progress = dataclasses.replace(
            held,
            state=state,
            step=held.step + count,
            position=position,
            is_saved=False,
            parent=None,
        )

    def note_start(self, data: dict[str, Any]) -> None:
        self._note(config=self.snapshot.saved, hooks={**self.progress.hooks, DATA_KEY: data})

    def note_saved(self) -> None:
        self._note(is_saved=True)

    def note_hooks(self, states: dict[str, Any]) -> None:
        self._note(hooks=states)

    def _note(self, **changes: Any) -> None:
        if self._progress:
            self._progress = dataclasses.replace(self._progress, **changes)
