"""The class that users subclass."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import optax
from flax import nnx
from ml_collections import ConfigDict

from meshfit import inference, placement, trees
from meshfit.checkpoints.weights import read_weights
from meshfit.checkpoints.workdir import Workdir
from meshfit.cluster.joining import initialize
from meshfit.configs import stored
from meshfit.configs.defaults import is_complete
from meshfit.configs.errors import UsageError
from meshfit.configs.names import resolve
from meshfit.configs.validation import complete
from meshfit.context import Context
from meshfit.engine import Engine
from meshfit.fitting import fitting
from meshfit.reporting.writers import Writer
from meshfit.run import Callback, loop
from meshfit.state import State


class Trainer:
    """Override `make_model`, `make_data` and `loss`. None of them names a device.

    The trainer keeps `config` itself, not a copy, and takes in changes to it at each `fit`.
    """

    def __init__(self, config: ConfigDict) -> None:
        self.config = config if is_complete(config) else complete(config)
        initialize()
        self._engine = Engine(self)

    # What to override.

    def make_model(self, rngs: nnx.Rngs) -> nnx.Module:
        """The model. This is traced, so that each device creates only its own share."""
        raise self._missing("make_model(self, rngs)")

    def make_data(self) -> Mapping[str, Any]:
        """A source for each split; "train" is required. Called once, when first needed."""
        raise self._missing("make_data(self)")

    def loss(self, model: Any, batch: Any, ctx: Context) -> Any:
        """One value per example, a `Mean`, or a dict of metrics with the key "loss".

        Do not average: the trainer does, over the whole batch, which is what makes it exact.
        """
        raise self._missing("loss(self, model, batch, ctx)")

    def make_optimizer(self) -> optax.GradientTransformation:
        """Any Optax optimizer, used as given. The default is built from `config.optimizer`."""
        return self._engine.default_optimizer()

    def make_weights(self) -> Mapping[str, Any] | None:
        """Arrays to start from, by path; each needs only a `shape` and slicing.

        Not traced, and skipped on a resume. The default reads `config.init_from`.
        """
        return read_weights(self.config.init_from) if self.config.init_from else None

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
        with fitting(self, [*self.make_callbacks(), *callbacks]) as started:
            if started:
                loop(*started)

    def evaluate(self, split: Any) -> dict[str, Any]:
        """The metrics of `loss` over a split, given by name or as a source, and "examples"."""
        return self._pass_over(split, inference.evaluate)

    def predict(self, split: Any) -> Any:
        """`outputs` for every example of a split, as NumPy arrays in the source's order."""
        return self._pass_over(split, inference.predict)

    def _pass_over(self, split: Any, function: Any) -> Any:
        engine = self._engine
        source = engine.split(split)
        with engine.working():
            return function(engine.program, engine.progress.state, source, engine.config)

    @property
    def data(self) -> Mapping[str, Any]:
        """What `make_data` returned."""
        return self._engine.splits.data

    @property
    def model(self) -> Any:
        """The current model, in eval mode. A view, valid until training goes on."""
        return self._engine.program.model(self.state)

    @property
    def state(self) -> State:
        """The current `params`, `variables`, `opt_state` and `ema`. A view, like `model`."""
        return self._engine.progress.state

    @property
    def step(self) -> int:
        """The number of batches done."""
        return self._engine.progress.step

    def placement(self) -> placement.Placement:
        """The bytes on each of this host's devices, and the arrays behind any imbalance."""
        return placement.measure(self._engine.devices, trees.named(self.state))

    @classmethod
    def load(cls, workdir: str | os.PathLike[str], step: int | str = "latest") -> Self:
        """A read-only trainer at a step of a run ("latest", "best" or a number), on the devices
        at hand. It takes no lock, so the run may still be going.

        Called on `Trainer` itself, it imports the class that the saved config names.
        """
        initialize()
        folder = Workdir(workdir)
        saved = folder.read_config()
        if cls is Trainer:
            stored.expose_trainer(saved)
        config = stored.from_json(saved)
        config.workdir = str(folder.path)
        options = config.strategy
        options.devices = ()
        if options.name == "auto":
            options.name = "fsdp"
        if jax.device_count() % (options.replicas * options.tensor):
            options.replicas = options.tensor = 1
        subclass: Any = cls
        if cls is Trainer:
            subclass = trainer_class(config, "Call load on your subclass instead.")
        return subclass(config)._at_step(step)

    def _at_step(self, step: int | str) -> Self:
        """Makes this trainer a read-only view of a checkpoint, and restores it."""
        engine = self._engine
        if engine.workdir is None:
            raise UsageError("workdir is None, so there is no checkpoint to read. Set workdir.")
        engine.loaded_step = step
        engine.open(tidy=False)
        return self


def trainer_class(config: ConfigDict, advice: str) -> type[Trainer]:
    cls = resolve(config.trainer, "trainer") if isinstance(config.trainer, str) else config.trainer
    if not (isinstance(cls, type) and issubclass(cls, Trainer)):
        raise UsageError(
            f"trainer={config.trainer!r} is not a subclass of meshfit.Trainer. {advice}"
        )
    return cls
