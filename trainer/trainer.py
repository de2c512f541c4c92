"""The class that users subclass."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar, cast

import optax
from flax import nnx
from ml_collections import ConfigDict

from meshfit import trees
from meshfit.checkpoints.workdir import Workdir
from meshfit.cluster import hosts
from meshfit.cluster.failures import failing_together
from meshfit.cluster.joining import initialize
from meshfit.configs import roles, stored
from meshfit.configs.class_names import resolve
from meshfit.configs.defaults import is_complete
from meshfit.configs.validation import complete, read_key
from meshfit.console import say
from meshfit.debugging.diagnosis import Diagnosis
from meshfit.diagnosis import placement, verification
from meshfit.diagnosis.verification import Verification
from meshfit.engine import inference, loading, replaying
from meshfit.engine.engine import Engine
from meshfit.engine.watch import default, read_attribute
from meshfit.errors import UsageError
from meshfit.export import exporting
from meshfit.export.parquet import write_parquet
from meshfit.loop import retracing
from meshfit.loop.fitting import fitting
from meshfit.loop.run import Callback, Run
from meshfit.model.context import Context
from meshfit.model.state import State
from meshfit.planning.planner import Planner
from meshfit.planning.plans import Plan
from meshfit.reporting.writers import Writer
from meshfit.step.phases import Phase
from meshfit.trees import Json
from meshfit.weights.reading import read_weights

T = TypeVar("T", bound="Trainer")


class Trainer:
    """Override `make_model`, `make_data` and `loss`. None of them names a device.

    The trainer keeps `config` itself, not a copy. Each call takes in what has changed since the
    last: in the config, on the trainer, or in a global that these methods read.
    """

    def __init__(self, config: ConfigDict) -> None:
        self.config = config if is_complete(config) else complete(config)
        initialize()
        self._engine = Engine(self)

    def __getattribute__(self, name: str) -> Any:
        stand_in = read_attribute(self, name)
        return super().__getattribute__(name) if stand_in is None else stand_in

    # What to override.

    def make_model(self, rngs: nnx.Rngs) -> nnx.Module:
        """The model. This is traced, so that each device creates only its own share."""
        raise self._missing("make_model(self, rngs)")

    @default
    def make_data(self) -> Mapping[str, Any]:
        """A source for each split; "train" is required. Called again if what it read changes."""
        raise self._missing("make_data(self)")

    @default
    def loss(self, model: Any, batch: Any, ctx: Context) -> Any:
        """The batch's loss, as a plain one-device loop would compute it.

        Return a scalar, one value per example, a `Mean`, or a dict of metrics with the key "loss".
        """
        raise self._missing("loss(self, model, batch, ctx)")

    def make_phases(self) -> Mapping[str, Phase] | None:
        """Several losses, in place of `loss` and `make_optimizer`. Each step runs them in order.

        It is called for each trace, so it should do nothing but make them.
        """

    @default
    def make_optimizer(self) -> optax.GradientTransformation:
        """Any Optax optimizer, used as given. The default is built from `config.optimizer`."""
        return self._engine.default_optimizer

    @default
    def make_weights(self) -> Mapping[str, Any] | None:
        """Arrays to start from, by path; each needs only a `shape` and slicing.

        Not traced, and skipped on a resume. The default reads `config.init_from`.
        """
        return read_weights(self.config.init_from) if self.config.init_from else None

    def weight_names(self) -> Mapping[str, str] | None:
        """Our path to the published name, for `init_from` and export.

        `{i}` stands for a layer, listed or stacked, and a final `.T` transposes, as in
        `{"blocks/{i}/up/kernel": "layers.{i}.up.weight.T"}`. Other paths keep their names.
        """

    def after_update(self, model: Any, ctx: Context) -> None:
        """Traced, once per update. It may write any variable, parameters included."""

    def outputs(self, model: Any, batch: Any, ctx: Context) -> Any:
        """What `predict` returns: arrays with one row per example."""
        raise self._missing("outputs(self, model, batch, ctx), for predict()")

    def make_callbacks(self) -> Sequence[Callback]:
        """Callbacks for each `fit`."""
        return ()

    def make_writers(self) -> Sequence[Writer]:
        """More places to send the logs to. Called for each `fit`, on the lead host only."""
        return ()

    def _missing(self, method: str) -> UsageError:
        return UsageError(f"{type(self).__name__} must define {method}.")

    # What to use.

    def fit(self, callbacks: Sequence[Callback] = ()) -> None:
        """Trains until `config.steps` in total, resuming from `config.workdir`."""
        with fitting(self, self._engine, [*self.make_callbacks(), *callbacks]) as loop:
            while loop and not loop.run.finished and loop.take_call():
                pass

    @contextlib.contextmanager
    def training(self, callbacks: Sequence[Callback] = ()) -> Iterator[Run]:
        """`fit`, for a loop of your own that calls `run.train_on(batch)` until `run.finished`.

        Leaving the block saves, and then raises `Preempted` if there was a SIGTERM.
        """
        with fitting(self, self._engine, [*self.make_callbacks(), *callbacks], True) as loop:
            assert loop
            yield loop.run

    def evaluate(self, split: Any) -> dict[str, Any]:
        """The metrics of `loss` over a split, given by name or as a source, and "examples"."""
        return self._pass_over(split, inference.evaluate)

    def predict(self, split: Any, keep: str | Sequence[str] = ()) -> Any:
        """`outputs` for every example of a split, as NumPy arrays in the source's order.

        Args:
            split: A name or a source.
            keep: Fields of the examples, such as ids or text, to return untouched. The result is
                then a dict of those and the outputs, which are under "output" unless they are one.
        """
        names = _field_names(keep)
        return self._pass_over(split, functools.partial(inference.predict, keep=names))

    def _pass_over(self, split: Any, function: Any) -> Any:
        engine = engine_of(self)
        source = engine.data.open(split)
        with engine.working(), engine.data.reading():
            return function(engine, source)

    def export(
        self,
        out: str | os.PathLike[str],
        format: str = "safetensors",
        only: str | Sequence[str] = (),
        dtype: str | None = None,
        overwrite: bool = False,
    ) -> None:
        """Writes the current model, as evaluation sees it. Every host must call it.

        Args:
            out: A file, or for "hub" and "adapter" a folder.
            format: "safetensors", "hub" (for transformers), "adapter" (for peft) or "stablehlo".
            only: Path patterns of the arrays to write.
            dtype: "float32", "bfloat16" or "float16", to cast floats to.
            overwrite: Replaces `out` even if it is not this run's own unedited output.
        """
        patterns = [only] if isinstance(only, str) else list(only)
        export_model(self, exporting.Request(os.fspath(out), format, patterns, dtype), overwrite)

    @property
    def data(self) -> Mapping[str, Any]:
        """What `make_data` returned."""
        return engine_of(self, retrace=False, together=False).splits.data

    @property
    def model(self) -> Any:
        """The current model, in eval mode. A view, valid until training goes on."""
        engine = engine_of(self)
        return engine.spec.with_turn_ends(engine.program.model(engine.progress.state))

    @property
    def state(self) -> State:
        """The current `params`, `variables`, `opt_state` and `ema`. A view, like `model`."""
        return engine_of(self, retrace=self._engine.is_fresh, together=False).progress.state

    @property
    def step(self) -> int:
        """The number of batches done."""
        known = self._engine.known_step(self.config)
        return (
            engine_of(self, retrace=False, together=False).progress.step if known is None else known
        )

    @property
    def history(self) -> list[dict[str, Any]]:
        """The lines of the log."""
        return engine_of(self, retrace=False, together=False).history()

    def placement(self) -> placement.Placement:
        """The bytes on each of this host's devices, and the arrays behind any imbalance."""
        engine = engine_of(self, retrace=False, together=False)
        return placement.measure(engine.devices, trees.named(engine.progress.state))

    @classmethod
    def load(cls, workdir: str | os.PathLike[str], step: int | str = "latest") -> Self:
        """A read-only trainer at a step of a run ("latest", "best" or a number), on the devices
        at hand, with the config that trained that step. It takes no lock, so the run may go on.

        Called on `Trainer` itself, it imports the class that the saved config names.
        """
        initialize()
        folder = Workdir(workdir)

        def make(saved: Json | None) -> Trainer:
            saved = saved or folder.read_config()
            if cls is Trainer:
                stored.expose_trainer(saved)
            config = loading.for_these_devices(stored.from_json(saved), folder)
            advice = "Call load on your subclass instead."
            return (trainer_class(config, advice) if cls is Trainer else cls)(config)

        return cast(Self, at_step(make, folder, step))


def _field_names(keep: str | Sequence[str]) -> list[str]:
    return [keep] if isinstance(keep, str) else list(dict.fromkeys(map(str, keep)))


def engine_of(trainer: Trainer, *, retrace: bool = True, together: bool = True) -> Engine:
    """A trainer's engine, with nothing stale in it. The arguments are those of `Engine.refresh`."""
    trainer._engine.refresh(retrace=retrace, together=together)
    return trainer._engine


def plan(trainer: Trainer, memory: int | str | None = None, topology: str | None = None) -> Plan:
    """What each strategy, microbatch count and remat setting needs on a device. Allocates no state.

    `memory` is the budget per device, by default `strategy.memory` or the device's limit.
    `topology` names other devices to plan for: nodes of GPUs, such as "h100:2x8", or a TPU slice,
    such as "v5e:4x4".
    """
    budget = read_key("strategy.memory", memory)
    planner = Planner(engine_of(trainer, together=False).subject(), budget, topology)
    return planner.plan(planner.candidates())


def verify(trainer: Trainer) -> Verification:
    """Compares the next step's gradients and model state on one device with those under each
    strategy and with microbatches. It changes nothing and writes nothing."""
    engine = engine_of(trainer, together=False)
    verification.require_comparable(engine.devices)
    with engine.working(), engine.data.reading():
        now, survey = engine.progress, engine.analysis.survey(engine.example())
        data = replaying.data_state(engine)
        return verification.verify(
            engine.program, now.state, engine.splits, now.position, data, survey
        )


def debug(trainer: Trainer, *, eager: bool = False) -> Diagnosis:
    """Replays the next step, and finds where a NaN or an infinity began. It changes nothing and
    writes nothing. Every host must call it.

    With `eager`, `loss` runs once on real arrays instead, so `print` and `breakpoint()` work.
    """
    engine = engine_of(trainer)
    with engine.working(), engine.data.reading():
        return replaying.debug(engine, eager)


def debug_step(
    make: Callable[[Json | None, bool], Trainer], workdir: Workdir | None, step: int, eager: bool
) -> Diagnosis:
    """`debug` for an earlier step of a run. `make(config, has_checkpoint)` gives a trainer for
    the saved config of that step, which starts afresh unless it has a checkpoint to start from."""
    past = retracing.past_of(workdir, step)
    trainer = make(past.config, past.checkpoint is not None)
    engine = engine_of(trainer)
    engine.loaded_step = past.checkpoint
    with engine.working(), engine.data.reading():
        notes = retracing.retrace(engine, step, past)
        found = replaying.debug(engine, eager)
    return dataclasses.replace(found, notes=[*notes, *found.notes])


def at_step(make: Callable[[Json | None], T], workdir: Workdir, step: int | str) -> T:
    """A read-only trainer at a checkpoint. `make` gives one for that step's saved config."""
    saved = loading.config_at(workdir, step)
    engine = engine_of(trainer := make(saved))
    engine.loaded_step = step
    held = engine.open(for_training=False)
    # Damage, or a run that is still training, may have made another step the latest.
    if saved and held.config and roles.changes_in_learning(saved, held.config, False):
        step = held.step
        del trainer, engine, held
        return at_step(make, workdir, step)
    return trainer


def write_predictions(
    trainer: Trainer,
    split: str,
    out: str,
    overwrite: bool = False,
    opened: Collection[str] = (),
    keep: Sequence[str] = (),
) -> int:
    """Returns the number of rows written. `opened` has the files that the run has opened."""

    def write(engine: Engine, source: inference.Split) -> int:
        claim = engine.claim(overwrite, opened)
        parts = inference.predictions(engine, source, _field_names(keep))
        with failing_together(), contextlib.closing(parts):
            return write_parquet(parts, out, claim) if hosts.is_lead() else sum(0 for _ in parts)

    return trainer._pass_over(split, write)


def export_model(trainer: Trainer, request: exporting.Request, overwrite: bool) -> None:
    engine = engine_of(trainer)
    state, claim = engine.progress.state, engine.claim(overwrite)
    with engine.working():
        say(exporting.export(request, claim, engine.spec, engine.program, state, engine.example))


def trainer_class(config: ConfigDict, advice: str) -> type[Trainer]:
    cls = resolve(config.trainer, "trainer") if isinstance(config.trainer, str) else config.trainer
    if not (isinstance(cls, type) and issubclass(cls, Trainer)):
        raise UsageError(
            f"trainer={config.trainer!r} is not a subclass of meshfit.Trainer. {advice}"
        )
    return cls
