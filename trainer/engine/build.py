"""What is made from one snapshot of the config and the trainer's methods. It is never updated:
after a change, the engine makes another."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from meshfit.analysis.analysis import Analysis
from meshfit.checkpoints import steps
from meshfit.checkpoints.workdir import Workdir
from meshfit.cluster import hosts
from meshfit.configs import reads
from meshfit.configs.patterns import select
from meshfit.configs.validation import with_changes
from meshfit.engine.snapshot import Snapshot
from meshfit.engine.watch import Watch
from meshfit.errors import UsageError
from meshfit.model.blueprint import Blueprint
from meshfit.pretrained.assembly import Assembly
from meshfit.step import optimizers, phases
from meshfit.step.layout import warn_of_whole_arrays
from meshfit.step.program import Program
from meshfit.step.recipe import Recipe
from meshfit.strategies import registry
from meshfit.weights.hub import Revisions


class Build:
    """Each part is made when it is first needed."""

    def __init__(
        self,
        snapshot: Snapshot,
        methods: Watch,
        total_steps: Callable[[], int],
        choose_layout: Callable[[], dict[str, Any]],
    ) -> None:
        self.methods = methods
        self._config, self._devices = snapshot.config, snapshot.devices
        self._total_steps = total_steps
        self._schedule = optimizers.make_schedule(self._config.optimizer, self._length)
        self._choose_layout = choose_layout
        parent = self._config.resume_from and Workdir(steps.locate(self._config.resume_from)[0])
        self.revisions = Revisions([run.starts for run in (snapshot.workdir, parent) if run])

    def _length(self) -> int:
        # The recipe traces the optimizer for its shapes, which is no reason to read the data.
        return self._total_steps() if "recipe" in vars(self) else 1

    @functools.cached_property
    def default_optimizer(self) -> Any:
        return optimizers.make_optimizer(self._config.optimizer, self._schedule)

    @functools.cached_property
    def assembly(self) -> Assembly:
        return Assembly(self.methods, self._config, self.revisions)

    @functools.cached_property
    def recipe(self) -> Recipe:
        blueprint = self.assembly.blueprint
        return Recipe(self.methods, blueprint, self._parts(blueprint), self._config)

    def _parts(self, blueprint: Blueprint) -> list[phases.Part]:
        options, methods = self._config.optimizer, self.methods
        for pattern, _ in options.groups:
            select([pattern], blueprint.parameters, "optimizer.groups")
        if (given := methods.make_phases()) is not None:
            if both := [name for name in ("loss", "make_optimizer") if methods.overrides(name)]:
                raise UsageError(
                    f"The trainer defines both make_phases and {both[0]}. Phases take the place of "
                    f"{both[0]}: rename or delete it, and give each Phase its own."
                )
            return phases.parts_of(given, blueprint, options, self._schedule)
        optimizer, rates = methods.make_optimizer(), None
        if optimizer is vars(self).get("default_optimizer"):
            rates = optimizers.rates(options, self._schedule, blueprint.trainable)
        elif options.groups and "default_optimizer" not in vars(self):
            raise UsageError(
                "optimizer.groups has no effect, since make_optimizer is overridden. Leave it "
                "empty, or build on super().make_optimizer()."
            )
        return [phases.only_part(blueprint, optimizer, rates)]

    @functools.cached_property
    def choice(self) -> dict[str, Any] | None:
        """What `strategy.name = "auto"` came to."""
        return self._choose_layout() if self._config.strategy.name == "auto" else None

    @functools.cached_property
    def program(self) -> Program:
        chosen = self.choice["options"] if self.choice else {}
        config = with_changes(self._config, {f"strategy.{k}": v for k, v in chosen.items()})
        recipe = self.recipe
        with reads.noted() as keys:
            strategy = registry.make_strategy(config.strategy, self._devices)
            program = Program(recipe, strategy, config, self.analysis.route)
        if hosts.is_lead():
            warn_of_whole_arrays(program.layout, program.blueprint, strategy)
            read = {key for (section, key) in keys if section == id(config.strategy)}
            for key in registry.unused_options(strategy, read):
                warnings.warn(
                    f"strategy.{key}={config.strategy[key]!r} has no effect under "
                    f"{type(strategy).__name__}. Use strategy.name='fsdp', or leave it unset.",
                    stacklevel=1,
                )
        return program

    @functools.cached_property
    def analysis(self) -> Analysis:
        return Analysis(self.recipe, self._config)
