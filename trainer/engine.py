"""What a `Trainer` builds from its methods and its config, each part when first needed."""

import contextlib
import functools
import math
import warnings
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax
from ml_collections import ConfigDict

from meshfit import optimizers, trees
from meshfit.checkpoints import restoring, steps
from meshfit.checkpoints.weights import place_weights
from meshfit.checkpoints.workdir import Workdir
from meshfit.cluster import compile_cache, hosts
from meshfit.configs import stored
from meshfit.configs.defaults import default_config, length_reads
from meshfit.configs.errors import RunError, UsageError, some_of
from meshfit.configs.validation import validate, with_changes
from meshfit.data.fields import UNNAMED, Fields
from meshfit.data.loader import Loader
from meshfit.data.shards import Shards
from meshfit.data.sources import Source, open_source
from meshfit.data.splits import Splits
from meshfit.model.blueprint import Blueprint
from meshfit.program import Program, Recipe
from meshfit.reporting.console import notice
from meshfit.state import warn_of_whole_arrays
from meshfit.stepper import Progress
from meshfit.strategies import Strategy, registry
from meshfit.survey import Survey, evaluation_names, survey

if TYPE_CHECKING:
    from meshfit.trainer import Trainer

# Keys that no compiled function depends on.
_HOST_KEYS = ("log_every", "eval_every", "writers", "shuffle", "steps_per_call", "workdir")
_HOST_SECTIONS = ("checkpoint.", "loader.", "profile.")


class Engine:
    def __init__(self, trainer: "Trainer") -> None:
        # Weak, so that dropping the trainer frees the devices at once.
        self.trainer: Trainer = weakref.proxy(trainer)
        # Set on a read-only trainer: "latest", "best" or a step.
        self.loaded_step: int | str | None = None
        self.is_fitting = False
        # What `strategy.name = "auto"` came to.
        self.chosen_layout: dict[str, Any] | None = None
        self._progress: Progress | None = None
        self._surveyed: Survey | None = None
        self._metric_names: dict[str, list[str]] = {}
        self._default: tuple[Any, Any] = (None, None)
        self._noticed: set[str] = set()
        self._traces_know_length = False
        self._adopt(validate(trainer.config))
        compile_cache.turn_off_if_unsafe()

    def _adopt(self, config: ConfigDict) -> None:
        self.devices = registry.pick_devices(config.strategy.devices)
        if config.strategy.name != "auto":
            registry.find(config.strategy.name)
        optimizers.find_alias(config.optimizer)
        self.workdir = Workdir(config.workdir) if config.workdir else None
        self.config = config
        self.saved_config = stored.to_json(config)

    def refresh(self) -> None:
        """Takes in what the user has changed in the config, and rebuilds what that affects."""
        config = validate(self.trainer.config)
        changed = set(stored.differences(self.saved_config, stored.to_json(config)))
        had_workdir = self.workdir is not None
        self._adopt(config)
        if "workdir" in changed:
            # Another directory is another run. But training that had none yet is given this one.
            root = self.workdir and self.workdir.checkpoints
            if had_workdir or (root and hosts.from_lead(lambda: steps.list_steps(root))):
                self._progress = None
        if any(key.startswith("data.") for key in changed):
            vars(self).pop("splits", None)
        if not self._traces_know_length and config.optimizer.schedule == "constant":
            changed -= {"steps", "epochs"}
        if any(key not in _HOST_KEYS and not key.startswith(_HOST_SECTIONS) for key in changed):
            for part in ("recipe", "program"):
                vars(self).pop(part, None)
            self._surveyed, self._metric_names = None, {}
            if self._progress and not self._progress.step:
                self._progress = None  # Nothing is lost, and the seed or init_from may be new.

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Around anything that traces or runs the user's code."""
        reads = length_reads(self.trainer.config)
        try:
            yield
        except jax.errors.UnexpectedTracerError as error:
            raise UsageError(
                "An array made in make_model or loss was kept outside the model's attributes, in "
                "a closure or on the trainer. Those methods are traced: store it in an "
                "nnx.Variable, or compute it with NumPy."
            ) from error
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
                raise
            raise RunError(out_of_memory_message(self.config, error)) from error
        finally:
            self._traces_know_length |= length_reads(self.trainer.config) != reads

    @functools.cached_property
    def splits(self) -> Splits:
        # `make_model` may be the first to ask, under a trace that the data must stay out of.
        with jax.core.eval_context():
            try:
                return Splits(self.trainer.make_data(), self._noticed)
            except FileNotFoundError as error:
                raise UsageError(f"make_data needs a file that is missing: {error}") from error

    def split(self, split: Any) -> tuple[Source, Fields]:
        if isinstance(split, str):
            return self.splits[split]
        return open_source(split, UNNAMED), Fields(UNNAMED, self._noticed)

    def example(self, split: str = "train") -> Any:
        """The shapes of one example."""
        shards = Shards(Strategy(self.devices, default_config().strategy), self.config.batch_size)
        config = with_changes(self.config, {"loader.workers": 0})
        return Loader(*self.splits[split], shards, config, training=split == "train").example()

    def metric_names(self, split: str) -> list[str]:
        """What evaluating a split will give, found by tracing alone."""
        if split not in self._metric_names:
            self._metric_names[split] = evaluation_names(
                self.recipe, self.config, self.example(split)
            )
        return self._metric_names[split]

    def survey(self, example: Any) -> Survey:
        self._surveyed = self._surveyed or survey(self.recipe, self.config, example)
        return self._surveyed

    def total_steps(self) -> int:
        if self.config.epochs is None:
            return self.config.steps
        length = self.splits.lengths["train"]
        if length is None:
            raise UsageError("epochs needs a length, but the 'train' split is a stream. Set steps.")
        # From where the run stands, in case an earlier part had another batch size.
        step, position = (
            (self._progress.step, self._progress.position) if self._progress else (0, 0)
        )
        left = round(self.config.epochs * length) - position
        return step + math.ceil(left / self.config.batch_size)

    def default_optimizer(self) -> Any:
        engine, options = weakref.proxy(self), self.config.optimizer
        schedule = optimizers.make_schedule(options, lambda: engine.total_steps())
        self._default = optimizers.make_optimizer(options, schedule), schedule
        return self._default[0]

    @functools.cached_property
    def recipe(self) -> Recipe:
        trainer, config = self.trainer, self.config
        methods = _Methods(trainer)
        with self.working():
            blueprint = Blueprint(methods.make_model, config.seed, config.freeze)
            self._default = None, None
            optimizer = trainer.make_optimizer()
            schedule = self._default[1] if optimizer is self._default[0] else None
            return Recipe(methods, blueprint, optimizer, schedule, config)

    @functools.cached_property
    def program(self) -> Program:
        options = self.config.strategy
        if options.name == "auto":
            from meshfit.planning.auto import choose_layout

            self.chosen_layout = choose_layout(self)
            options = ConfigDict({**options.to_dict(), **self.chosen_layout["options"]})
        program = Program(self.recipe, registry.make_strategy(options, self.devices), self.config)
        if hosts.is_lead():
            warn_of_whole_arrays(program.layout, program.blueprint, program.strategy)
        if self._progress:
            self._move(self._progress, program)
        return program

    def _move(self, progress: Progress, program: Program) -> None:
        old, new = (
            {name: (x.shape, x.dtype) for name, x in trees.named(state).items()}
            for state in (progress.state, program.layout)
        )
        if changed := [name for name in old | new if old.get(name) != new.get(name)]:
            raise UsageError(
                f"The config now gives other arrays than this trainer holds: {some_of(changed)}. "
                "Undo the change, or make a new trainer."
            )
        arrays = trees.named(progress.state)
        progress.state = trees.map_named(
            lambda name, like: jax.device_put(arrays[name], like.sharding), program.layout
        )

    @property
    def progress(self) -> Progress:
        self._forget_used_state()
        return self._progress or self.open(tidy=False)

    def _forget_used_state(self) -> None:
        if self._progress and self._progress.state.step.is_deleted():
            self._progress = None
            warnings.warn(
                "A step was cut short and took the state with it. Going back to "
                + ("the last checkpoint." if self.workdir else "the start, as workdir is None."),
                stacklevel=1,
            )

    def open(self, tidy: bool) -> Progress:
        """Restores or creates the state, unless the one in hand is the newest."""
        self._forget_used_state()
        program, held = self.program, self._progress
        root = self.workdir and self.workdir.checkpoints
        if held and root:
            listed = hosts.from_lead(lambda: steps.list_steps(root))
            held.saved_step = held.step if held.step in listed else None
            if listed and listed[-1] > held.step:
                self._progress = held = None
        with self.working():
            self._progress = held or self._restore(tidy) or self._create(program)
        return self._progress

    def _restore(self, tidy: bool) -> Progress | None:
        if not self.workdir:
            return None
        root, which = self.workdir.checkpoints, self.loaded_step
        target = restoring.Target(self.program.layout, self.saved_config)
        if which in (None, "latest"):
            found = restoring.restore_newest(root, target, tidy)
        else:
            found = restoring.restore_chosen(root, which, target)
        if which == "best" and (best := hosts.from_lead(lambda: steps.read_best(root))):
            notice(f"The best is {steps.describe_best(best)}.")
        if found is None:
            if which is not None:
                raise UsageError(f"{self.workdir.path} has no checkpoint yet. Train it first.")
            return None
        state, record = found
        return Progress(
            state, record.step, record.position, record.hooks, record.step, record.config
        )

    def _create(self, program: Program) -> Progress:
        weights = self.trainer.make_weights()
        wanted = program.layout.model_arrays()
        return Progress(program.create({} if weights is None else place_weights(weights, wanted)))


class _Methods:
    """A trainer's traced methods, without a strong reference to it."""

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer

    def __getattr__(self, name: str) -> Any:
        trainer = self._trainer
        return lambda *args: getattr(trainer, name)(*args)


def out_of_memory_message(config: ConfigDict, error: BaseException) -> str:
    return (
        f"Out of memory ({str(error).splitlines()[0]:.200}). To hold fewer activations, raise "
        f"microbatches (now {config.microbatches}), set remat, or set precision='bfloat16'. To "
        f"hold less state, set strategy.name='fsdp' (now {config.strategy.name!r}) or add devices. "
        "`meshfit plan` shows what fits."
    )
