"""Holds a trainer's state, data and program, and is alone in changing them."""

import contextlib
import copy
import dataclasses
import functools
import math
import warnings
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import numpy as np
import optax
from etils import epath
from ml_collections import ConfigDict

from meshfit.analysis import constants
from meshfit.analysis.analysis import Analysis
from meshfit.checkpoints import steps
from meshfit.checkpoints.lines import read_lines
from meshfit.checkpoints.record import DATA_KEY, Record
from meshfit.checkpoints.restoring import Target
from meshfit.checkpoints.workdir import Workdir
from meshfit.cluster import hardware, hosts, joining
from meshfit.configs import reads, roles, stored
from meshfit.configs.defaults import default_config
from meshfit.configs.validation import auto_keys, before_choosing, validate, with_changes
from meshfit.console import notice
from meshfit.data.splits import Splits
from meshfit.engine import beginning, vocabularies
from meshfit.engine import progress as progresses
from meshfit.engine.data import Data
from meshfit.engine.progress import Progress
from meshfit.engine.snapshot import Snapshot
from meshfit.engine.watch import Watch, is_inside_a_method
from meshfit.errors import RunError, UsageError, outages_explained
from meshfit.export.owning import Claim
from meshfit.model.state import State
from meshfit.planning import auto
from meshfit.planning.planner import Subject
from meshfit.pretrained.pretrained_spec import PretrainedSpec
from meshfit.step import cohorts, optimizers, phases
from meshfit.step.compiled import CompiledFunctions
from meshfit.step.layout import warn_of_whole_arrays
from meshfit.step.program import Program
from meshfit.step.reports import Report
from meshfit.strategies import Strategy, registry
from meshfit.trees import Batch, Example, Json
from meshfit.weights.origins import Origins

# The total of a run that ends with its stream's last epoch, which cannot be known beforehand.
UNKNOWN_STEPS = 2**31 - 1
# The engine that was last made from each config, or trained on it, by the config's id.
_owners: weakref.WeakValueDictionary[int, "Engine"] = weakref.WeakValueDictionary()
# The cached properties that come from tracing the user's code.
_TRACED = ("methods", "spec", "schedule", "default_optimizer", "analysis", "unplaced", "_placed")


class Engine:
    """What is behind one `Trainer`. Each part is made when it is first needed.

    Attributes:
        snapshot: The config, as it stood at the last `refresh`.
        data: What `make_data` returned.
        loaded_step: On a read-only trainer, "latest", "best" or a step.
        between_batches: Called in a pass over a split. It may raise, to give the pass up.
        flush_log: During a run, writes out the log lines that are waiting.
    """

    def __init__(self, trainer: Any) -> None:
        # Weak, so that dropping the trainer frees the devices at once.
        self._trainer = weakref.ref(trainer)
        self.snapshot = Snapshot.of(trainer.config)
        self.data = Data(trainer)
        self.loaded_step: int | str | None = None
        self.between_batches: Callable[[], None] | None = None
        self.flush_log: Callable[[], None] | None = None
        self._is_fitting = False
        self._progress: Progress | None = None
        self._weights = Watch(trainer)
        self._said: list[str] = []
        self._compiled = CompiledFunctions(
            constants.require_the_same if hosts.count() > 1 else None
        )
        self._take_over(trainer.config)
        joining.turn_off_unsafe_cache()

    # Taking in changes.

    def _take_over(self, config: ConfigDict) -> None:
        """Makes later edits of `config` this engine's. An earlier trainer keeps its own copy."""
        if (last := _owners.get(id(config))) and last is not self:
            last._ceded = config
            last.methods.config = last._weights.config = last.data.watch.config = last.config
        self._ceded: ConfigDict | None = None
        self._weights.config = self.data.watch.config = None
        _owners[id(config)] = self

    def refresh(self, *, retrace: bool, for_training: bool = False, together: bool = True) -> None:
        """Drops whatever is stale. Every public entry begins here, and a run does nothing here.

        Args:
            retrace: Traces the user's code again. Without it, only a change in the config does.
            for_training: A run is about to start.
            together: All hosts are making this call, and so can agree on what to drop.
        """
        trainer = self._trainer()
        if trainer is None or self._is_fitting or is_inside_a_method(trainer):
            return
        if trainer.config is self._ceded and not for_training:
            return
        # While it was ceded, the methods read a copy, so their reads say nothing of this config.
        had_ceded = self._ceded is not None
        self._take_over(trainer.config)
        if changed := self.snapshot.changed_keys(trainer.config):
            self.snapshot = Snapshot.of(trainer.config)
        stale = [self.data.check(), bool(self.is_fresh and self._weights.changed())]
        if hosts.count() > 1:
            stale = (
                list(map(any, zip(*hosts.exchange(stale), strict=True)))
                if together
                else [False] * 2
            )
        if stale[0] or any(had_ceded or key.startswith("data.") for key in changed):
            self.data.drop(trainer, is_noticed=not self.is_fresh)
            retrace = True
        if stale[1] or not all(map(roles.is_harmless, changed)):
            vars(self).pop("choice", None)
            self._weights = Watch(trainer)
            if self.is_fresh:
                self._progress = None  # Nothing is lost, and the seed or init_from may be new.
        if {"workdir", "resume_from"} & changed:
            vars(self).pop("origins", None)
        if retrace or changed or had_ceded:
            self._forget_traces()
        if "workdir" in changed or for_training:
            self._follow_workdir(for_training)

    def _forget_traces(self) -> None:
        for name in _TRACED:
            vars(self).pop(name, None)

    def _follow_workdir(self, for_training: bool) -> None:
        """Drops the state if `workdir` is another run. Unsaved training moves to an empty one."""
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
        """Marks a run as going on. Nothing is traced again until it ends."""
        if self.loaded_step is not None:
            raise UsageError(
                "A trainer from load() is read-only. To train on, make one from a config."
            )
        if self._is_fitting:
            raise UsageError("fit() is already running on this trainer. Let it finish first.")
        self.refresh(retrace=True, for_training=True)
        if auto.is_for_reading(vars(self).get("choice")):
            del self.choice
        self._is_fitting = True
        try:
            with self.data.reading():
                yield
        finally:
            self._is_fitting = False

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Wraps calls of the user's code, and turns JAX's errors into ones that give a way out."""
        try:
            with outages_explained("The object store"):
                yield
        except jax.errors.UnexpectedTracerError as error:
            raise UsageError(
                "An array made in make_model or loss was kept outside the model's attributes, in "
                "a closure or on the trainer. Those methods are traced: store it in an "
                "nnx.Variable, or compute it with NumPy."
            ) from error
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if not hardware.is_out_of_memory(error):
                raise
            raise RunError(
                f"Out of memory ({str(error).splitlines()[0]:.200}). To hold fewer activations, "
                f"raise microbatches (now {self.config.microbatches}), set remat, or set "
                "precision='bfloat16'. To hold less state, set strategy.name='fsdp' (now "
                f"{self.config.strategy.name!r}) or add devices. Each of those but precision takes "
                "'auto', within strategy.memory, and `meshfit plan` shows what fits."
            ) from error

    # The config and the data.

    @property
    def config(self) -> ConfigDict:
        return self.snapshot.config

    @property
    def workdir(self) -> Workdir | None:
        return self.snapshot.workdir

    @property
    def devices(self) -> list[jax.Device]:
        return self.snapshot.devices

    @property
    def splits(self) -> Splits:
        return self.data.splits

    def example(self, split: str = "train") -> Example:
        """The shapes of one example."""
        with self.data.reading():
            return self.splits.example(split, self.config, self.devices)

    def total_steps(self) -> int:
        """The step at which training ends."""
        if self.config.epochs is None:
            return self.config.steps
        source = self.splits["train"][0]
        if source.mixture:
            raise UsageError("epochs needs an end, but the 'train' split is a mixture. Set steps.")
        if source.is_stream:
            if self.config.epochs % 1:
                raise UsageError(
                    f"epochs={self.config.epochs} needs a length, but the 'train' split is a "
                    "stream. Give a whole number, or set steps."
                )
            return UNKNOWN_STEPS if self.config.epochs else 0
        # From where the run stands, in case an earlier part had another batch size.
        held = self._progress
        step, position = (held.step, held.position) if held else (0, 0)
        left = round(self.config.epochs * len(source.raw)) - position
        return step + math.ceil(left / self.config.batch_size)

    def claim(self, overwrite: bool, opened: Collection[str] = ()) -> Claim:
        """Which files an export or a prediction may replace. The run has read those `opened`."""
        workdir, config = self.workdir, stored.flat_values(self.snapshot.saved)
        given = [
            x for key, x in config.items() if roles.is_under(key, "model", "data", "init_from")
        ]
        named = [x for x in jax.tree.leaves(given) if isinstance(x, str) and x.isprintable() and x]
        models = [x["name"] for x in self.progress.origins.get("models", {}).values()]
        inputs = [*opened, *named, *models, *(x.name for x in self.origins.found.values())]
        identity = workdir.identity() if workdir else self.progress.identity
        return Claim(identity, "this run's own output", overwrite, inputs, workdir and workdir.path)

    def last_start(self) -> Json:
        """The last line of `starts.jsonl`, of this run or of the one that it was forked from."""
        workdir = (self._progress and self._progress.parent) or self.workdir
        return workdir.last_start() if workdir else {}

    def history(self) -> list[Json]:
        """The lines of the log."""
        if self.workdir is None:
            return copy.deepcopy(self._progress.log) if self._progress else []
        if self.flush_log:
            self.flush_log()
        return read_lines(self.workdir.metrics)

    # From the config to a program: the model's spec, the program on no devices, and then on these.

    @functools.cached_property
    def methods(self) -> Watch:
        """The trainer's traced methods."""
        watch = Watch(self._trainer(), is_started=False)
        watch.config = None if self._ceded is None else self.config
        return watch

    @functools.cached_property
    def origins(self) -> Origins:
        engine = weakref.proxy(self)
        return Origins([run.starts for run in self.snapshot.runs], lambda: engine.recall_origins())

    def recall_origins(self) -> tuple[Json, list[epath.Path]]:
        """What the run began from, and the folders that have the files of that."""
        held = self._progress
        return beginning.recall(self.snapshot, held.origins if held and held.step else None)

    def _new_spec(self) -> PretrainedSpec:
        self.origins.found.clear()
        return PretrainedSpec(self.methods, self._weights.make_weights, self.config, self.origins)

    @functools.cached_property
    def spec(self) -> PretrainedSpec:
        return self._new_spec()

    def recipe(self, origins: Json, is_checked: bool = False) -> str | None:
        """A hash of how the frozen weights are made. `is_checked` traces twice, to be sure."""
        if self.methods.overrides("make_weights") or "drawn" not in origins:
            return None
        specs = [self.spec, *([self._new_spec()] if is_checked and origins["drawn"] else [])]
        found = {beginning.recipe(spec, origins["drawn"], self.devices[0]) for spec in specs}
        return found.pop() if len(found) == 1 else None

    @functools.cached_property
    def schedule(self) -> optax.Schedule:
        engine = weakref.proxy(self)

        def total_steps() -> int:
            # The optimizer is first traced for its shapes, which is no reason to read the data.
            total = engine.total_steps() if "unplaced" in vars(engine) else 1
            if total == UNKNOWN_STEPS:
                raise UsageError(
                    f"optimizer.schedule={engine.config.optimizer.schedule!r} decays to the last "
                    "step, which is not known for epochs of a stream. Set steps instead, with a "
                    "stream whose function takes `epoch`, or use a constant rate."
                )
            return total

        return optimizers.make_schedule(self.config.optimizer, total_steps)

    @functools.cached_property
    def default_optimizer(self) -> optax.GradientTransformation:
        engine = weakref.proxy(self)

        def missed_so_far() -> list[np.ndarray]:
            held = engine._progress
            return cohorts.missed_so_far(held.state.opt_state) if held and not held.is_lost else []

        given = self.config.optimizer, self.schedule, self.spec, missed_so_far
        return optimizers.ConfigOptimizer(*given).transformation()

    def unread_optimizer_keys(self) -> list[str]:
        """The keys of `config.optimizer` that were set, and that nothing traced so far has read."""
        if any(phase.is_configured for phase in self.unplaced.phases):
            return []
        changed = stored.differences(stored.to_json(validate({})), self.snapshot.saved)
        read = self.methods.keys_read()
        return [
            k for k in changed if roles.is_under(k, "optimizer") and not roles.is_under(k, *read)
        ]

    @functools.cached_property
    def analysis(self) -> Analysis:
        return Analysis(self.methods, self.spec, before_choosing(self.config))

    @functools.cached_property
    def unplaced(self) -> Program:
        """The program before a strategy is chosen. `Program.on` places it."""
        resolve = functools.partial(
            phases.resolve,
            self.methods,
            self.spec,
            self.config.optimizer,
            self.schedule,
            configured=lambda: self.default_optimizer,
            was_asked_for=lambda: "default_optimizer" in vars(self),
        )
        found = self.methods.run(resolve)  # A schedule of the user's may read the config.
        strategy = Strategy(self.devices, default_config().strategy)
        config = before_choosing(self.config)
        return Program(self.methods, self.spec, found, self.analysis.route, strategy, config)

    def subject(self) -> Subject:
        """What the planner needs to know."""
        example = self.example()
        with self.working():
            source = self.splits["train"][0]
            return Subject(self.config, self.unplaced, self.analysis, source, example)

    @functools.cached_property
    def choice(self) -> Json | None:
        """What the config's "auto" values came to."""
        if not auto_keys(self.config):
            return None
        given = self.subject, self.snapshot.saved, self.devices, self.last_start()
        return auto.choose(*given, for_training=self._is_fitting)

    @property
    def _memory(self) -> int | None:
        """A device's, rounded down so that hosts with the same cards compile the same step."""
        local = [device for device in self.devices if device.process_index == jax.process_index()]
        limit = hardware.memory_limit(local[0], len(local))
        return limit and (limit // 2**30 * 2**30 or limit)

    @functools.cached_property
    def _placed(self) -> Program:
        chosen = auto.changes(self.choice or {})
        if chosen.get("strategy.stages", self.config.strategy.stages) > 1:
            chosen["strategy.memory"] = self.config.strategy.memory or self._memory
        config = with_changes(self.config, chosen)
        unplaced = self.unplaced
        with reads.noted() as keys:
            strategy = registry.make_strategy(config.strategy, self.devices)
            program = unplaced.on(strategy, config, self._compiled)
        if hosts.is_lead():
            warn_of_whole_arrays(program.layout, program.spec, strategy)
            read = {key for (section, key) in keys if section == id(config.strategy)}
            registry.warn_of_unused_options(strategy, read)
        return program

    @property
    def program(self) -> Program:
        with self.working():
            return self._placed

    # The state, the step and the position.

    @property
    def progress(self) -> Progress:
        held = self._progress
        if held and held.program() is self.program and not held.is_lost:
            return held
        return self.open(for_training=False)

    @property
    def step(self) -> int:
        """The number of batches done. It is known even if a failed step has taken the state."""
        return (self._progress or self.progress).step

    def known_step(self, config: ConfigDict) -> int | None:
        """The step, if it can be told at once: `config` names the run that is in hand, or none."""
        is_taken_in = self._is_fitting or config is self._ceded
        if not (is_taken_in or self.snapshot.names_the_run_of(config)):
            return None
        if self._progress and not self._progress.is_lost:
            return self._progress.step
        return None if self.workdir or self.config.resume_from else 0

    @property
    def is_fresh(self) -> bool:
        """Whether no step has been taken or restored, so that the state may be made again."""
        held = self._progress
        return held is None or held.parent is not None or not held.step

    @property
    def has_unsaved_state(self) -> bool:
        held = self._progress
        return held is not None and not (held.is_saved or held.is_lost)

    def open(self, for_training: bool) -> Progress:
        """Restores or creates the state, unless the one in hand is the newest.

        With `for_training`, damaged checkpoints are set aside.
        """
        with self.working():
            if self._progress and not self._progress.step and self._starts_otherwise():
                self._progress = None
        program, held, workdir = self.program, self._progress, self.workdir
        if held and held.is_lost:
            self._progress = held = None
            back = "the last checkpoint" if workdir else "the start, as workdir is None"
            warnings.warn(
                f"A step was cut short and took the state with it. Going back to {back}.",
                stacklevel=1,
            )
        if held and workdir and for_training:
            listed = hosts.from_lead(lambda: steps.list_steps(workdir.checkpoints))
            held = dataclasses.replace(held, is_saved=held.step in listed)
            if listed and listed[-1] > held.step:
                self._progress = held = None
        with self.working():
            held = self._moved_or_made(held, program, for_training)
            beginning.refuse_another_model(held.origins, self.spec, program.layout)
            self._progress = held
        if not for_training and held.config:
            self._say_what_differs(held, held.config)
        return held

    def _moved_or_made(
        self, held: Progress | None, program: Program, for_training: bool
    ) -> Progress:
        saved, workdir = self.snapshot.saved, self.workdir
        if held:
            held = progresses.moved(held, program)
            if held.config:
                roles.refuse_misreading(held.config, saved, f"step {held.step}", for_training)
            return held
        remake = functools.partial(beginning.first_state, program, self.spec)
        target = Target(program.layout, program.phases, saved, for_training, lambda: remake()[0])
        if workdir and (
            held := progresses.restore(program, target, workdir, self.loaded_step, for_training)
        ):
            return held
        if self.config.resume_from:
            return progresses.fork(program, self.snapshot, target)
        state, origins = beginning.first_state(program, self.spec)
        # A run moves on at once, so only a state that may wait needs to know its source.
        source = None if for_training else self._source()
        return Progress(state, weakref.ref(program), workdir, origins=origins, source=source)

    def changes_in_learning(self, before: Json) -> roles.Changes:
        """Where the config differs from a saved one in what would be learned."""
        return roles.changes_in_learning(before, self.snapshot.saved, bool(self.spec.statistics))

    def _say_what_differs(self, held: Progress, trained_with: Json) -> None:
        """Tells the user, once, how the config differs from the one that trained the state."""
        changes = self.changes_in_learning(trained_with)
        changes.pop("resume_from", None)
        if (lines := stored.describe(changes)) and lines != self._said:
            notice(f"Changed in the config since step {held.step} was trained: {'; '.join(lines)}")
        self._said = lines

    def _source(self) -> object:
        return self.program.initial_digest(), self.spec.promised

    def _starts_otherwise(self) -> bool:
        """Whether the untrained state in hand is no longer what the user's code would make."""
        held = self._progress
        if held is None or held.program() is self.program or held.source == (now := self._source()):
            return False
        # Code that draws its weights with NumPy gives others each time. That is no change.
        self._forget_traces()
        return self._source() == now

    def take_steps(self, block: Batch, ends: jax.Array | None, count: int) -> Report:
        """Sends the `count` steps between `ends` of a block to the devices, and does not wait."""
        assert self._progress
        state, report = self._placed.train(self._progress.state, block, ends)
        self._move_on(count, state)
        return report

    def take_back(self, count: int) -> None:
        """Uncounts the last steps, which the guard halted and so changed nothing."""
        state = jax.block_until_ready(self.progress.state)
        self._move_on(-count, dataclasses.replace(state, halted=self.program.replicate(False)))

    def set_learning_rate_scale(self, scale: float) -> None:
        array = self.program.replicate(np.float32(scale))
        self._note(state=dataclasses.replace(self.progress.state, learning_rate_scale=array))

    def _move_on(self, count: int, state: State) -> None:
        held = self._progress
        assert held
        position = held.position + count * self.config.batch_size
        self._progress = dataclasses.replace(
            held,
            state=state,
            step=held.step + count,
            position=position,
            is_saved=False,
            config=self.snapshot.saved if held.step + count else None,
            parent=None,
            bad_batch=None,
        )

    def note_start(self, data: Json) -> None:
        held = self.progress
        origins = beginning.complete(
            held.origins, self.spec, held.state, functools.partial(self.recipe, is_checked=True)
        )
        origins |= beginning.tokenizer(self.spec, origins, self.data.encoders)
        data = data | vocabularies.recorded(self.data.all_encoders, held.hooks.get(DATA_KEY, {}))
        self._note(origins=origins, hooks={**held.hooks, DATA_KEY: data})

    def note_saved(self, record: Record) -> None:
        self._note(is_saved=True, record=record)

    def note_bad_batch(self, batch: Batch | None) -> None:
        self._note(bad_batch=batch)

    def note_hooks(self, states: Json) -> None:
        self._note(hooks=states)

    def _note(self, **changes: Any) -> None:
        if self._progress:
            self._progress = dataclasses.replace(self._progress, **changes)
