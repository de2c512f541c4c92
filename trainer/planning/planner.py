"""Lists the ways to run, prunes them by arithmetic, and compiles the few that matter."""

import functools
from collections.abc import Iterator, Sequence
from importlib import metadata
from typing import TYPE_CHECKING, Any

import jax
from ml_collections import ConfigDict

from meshfit import trees
from meshfit.cluster import hardware
from meshfit.configs.errors import UsageError
from meshfit.configs.names import name_of
from meshfit.configs.validation import read_key, with_changes
from meshfit.objective import class_name
from meshfit.planning import costs
from meshfit.planning.activations import Activations, Shares
from meshfit.planning.compiling import compile_alone, compiled_peak, lower_step
from meshfit.planning.plans import Candidate, Plan
from meshfit.planning.topologies import absent_devices, absent_memory, refused_bytes
from meshfit.program import Program
from meshfit.reporting.summary import device_signature, state_bytes
from meshfit.strategies import registry
from meshfit.survey import choose_steps_per_call

if TYPE_CHECKING:
    from meshfit.engine import Engine
    from meshfit.trainer import Trainer

_MOST_COMPILES = 3
Layout = tuple[str, int, int]  # A strategy's name, replicas and tensor width.


def plan(trainer: "Trainer", memory: int | str | None = None, topology: str | None = None) -> Plan:
    """What each strategy, microbatch count and remat setting needs on a device. Allocates no state.

    `memory` is the budget per device, by default `strategy.memory` or the device's limit.
    `topology` names other devices to plan for: nodes of GPUs, such as "h100:2x8", or a TPU slice,
    such as "v5e:4x4".
    """
    planner = Planner(trainer._engine, read_key("strategy.memory", memory), topology)
    return planner.plan(planner.candidates())


class Planner:
    def __init__(self, engine: "Engine", memory: int | None, topology: str | None) -> None:
        self.engine, self.config = engine, engine.config
        self.devices = absent_devices(topology) if topology else engine.devices
        self.memory = memory or self.config.strategy.memory or self._limit(topology is None)
        budget = memory or self.config.strategy.memory
        self._is_whole_card = not budget and bool(topology) and self.devices[0].platform == "gpu"
        self.example = engine.example()
        self.facts = engine.survey(self.example)
        self.remat = tuple(map(class_name, self.config.remat))
        self.activations = functools.cache(self._activations)
        self._names: dict[str, Any] = {}

    def _limit(self, is_present: bool) -> int:
        local = [d for d in self.devices if d.process_index == jax.process_index()] or self.devices
        limit = (
            hardware.memory_limit(local[0], len(local)) if is_present else absent_memory(local[0])
        )
        if not limit:
            raise UsageError(
                f"The memory of a {local[0].device_kind} is not known. Set strategy.memory or "
                "--memory, as in 16GiB."
            )
        return limit

    def _activations(self, remat: tuple[str, ...]) -> Activations:
        return Activations(
            self.engine.recipe,
            with_changes(self.config, {"remat": remat}),
            self.example,
            self.devices[0],
        )

    def program(self, layout: Layout, microbatches: int = 1, remat: Sequence[str] = ()) -> Program:
        name, replicas, tensor = layout
        options = {"name": self._names.get(name, name), "replicas": replicas, "tensor": tensor}
        changes = {f"strategy.{key}": value for key, value in options.items()}
        config = with_changes(
            self.config, {**changes, "microbatches": microbatches, "remat": remat}
        )
        strategy = registry.make_strategy(config.strategy, self.devices)
        return Program(self.engine.recipe, strategy, config)

    def own_layout(self) -> Layout | None:
        options = self.config.strategy
        name = name_of(options.name) or options.name
        self._names[name] = options.name
        return None if name == "auto" else (name, options.replicas, options.tensor)

    def _programs(self) -> Iterator[tuple[Layout, Program]]:
        options, own = self.config.strategy, self.own_layout()
        # Links between slices, or between hosts without a torus, are the slow ones.
        island = "slice_index" if self.devices[0].platform == "tpu" else "process_index"
        islands = len({getattr(device, island, 0) for device in self.devices})
        layouts = [(name, 1, 1) for name in ("jit", "pmap", "zero1", "fsdp")]
        layouts += [("fsdp", n, 1) for n in (islands, options.replicas) if n < len(self.devices)]
        layouts += [("fsdp", 1, width) for width in (options.tensor, 2, 4, 8)]
        for layout in dict.fromkeys([*layouts, *filter(None, [own])]):
            try:
                yield layout, self.program(layout)
            except UsageError:
                # Only the widths and replicas that we made up may fail to suit the model.
                if layout == own or layout[1:] == (1, 1):
                    raise

    def _microbatch_counts(self, shards: int) -> list[int]:
        size, own = self.config.batch_size, self.config.microbatches
        blueprint = self.engine.recipe.blueprint
        must_divide = any(map(blueprint.is_live_statistic, blueprint.variables))
        rows = -(-size // shards)
        more = [n for n in (*(2**i for i in range(rows.bit_length())), rows) if n != own]
        if self.facts.gathers:
            more = []
        return sorted({own, *(n for n in more if not must_divide or size % (shards * n) == 0)})

    def candidates(self) -> list[Candidate]:
        """Best first: the fewest microbatches, then no remat, then the least traffic."""
        block = self.activations(()).block_class()
        remats = dict.fromkeys([(), self.remat or ((block,) if block else ())])
        found = []
        for layout, program in self._programs():
            parts, shards = state_bytes(program), program.strategy.shards
            shares, gradients = costs.shares(program), costs.gradient_bytes(program)
            examples = self.steps_per_call(program.config) * trees.total_bytes(self.example)
            for count in self._microbatch_counts(shards):
                rows = -(-self.config.batch_size // (shards * count))
                found += [
                    Candidate(
                        *layout,
                        microbatches=count,
                        remat=remat,
                        parameter_bytes=parts["parameters"],
                        optimizer_bytes=parts["optimizer"],
                        state_bytes=sum(parts.values()),
                        # With microbatches, a running sum lives beside the current gradient.
                        gradient_bytes=gradients * min(count, 2),
                        activation_bytes=count * rows * examples
                        + max(self.activations(remat).peak_bytes(rows, shares) - gradients, 0),
                        traffic_bytes=costs.traffic_bytes(program, count, self.facts.flops),
                    )
                    for remat in remats
                ]
        for candidate in found:
            self._total(candidate)
        return sorted(found, key=lambda c: (c.microbatches, bool(c.remat), c.traffic_bytes))

    def _total(self, c: Candidate) -> None:
        c.peak_bytes = c.state_bytes + c.gradient_bytes + c.activation_bytes
        c.fits = c.peak_bytes <= self.memory

    def _compile(self, c: Candidate) -> None:
        program = self.program((c.strategy, c.replicas, c.tensor), c.microbatches, c.remat)
        platform = self.devices[0].platform
        try:
            lowered = lower_step(program, self.example, self.steps_per_call(program.config))
            peak = compiled_peak(compile_alone(lowered, platform), platform)
        except jax.errors.JaxRuntimeError as error:
            # The TPU compiler refuses a program that is too large for the chip.
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            peak = max(refused_bytes(str(error)) or c.peak_bytes, self.memory + 1)
        # The compiler may reuse a gradient's memory before the last one is made.
        c.gradient_bytes = min(c.gradient_bytes, max(peak - c.state_bytes, 0))
        c.activation_bytes = max(peak - c.state_bytes - c.gradient_bytes, 0)
        c.source = "compiled"
        self._total(c)

    def steps_per_call(self, config: ConfigDict) -> int:
        source, _ = self.engine.splits["train"]
        return choose_steps_per_call(
            self.facts, config, source, self.example, self.devices[0].platform
        )

    def plan(self, candidates: list[Candidate], compile: bool = True) -> Plan:
        # pmap is never advised: it draws other random numbers, and saves nothing over jit.
        own = (self.own_layout(), self.config.microbatches, self.remat)
        is_own = {
            id(c): ((c.strategy, c.replicas, c.tensor), c.microbatches, c.remat) == own
            for c in candidates
        }
        choices = sorted(
            (c for c in candidates if c.strategy != "pmap" or is_own[id(c)]),
            key=lambda c: not is_own[id(c)],
        )
        for attempts_left in reversed(range(_MOST_COMPILES * compile)):
            # An estimate may be too high. While compiles remain, allow for that.
            share = 0.7 if attempts_left else 1.0
            hopeful = (
                c
                for c in choices
                if c.source == "estimate"
                and c.state_bytes + share * (c.peak_bytes - c.state_bytes) <= self.memory
            )
            if (tried := next(hopeful, None)) is None:
                break
            estimate = tried.activation_bytes
            self._compile(tried)
            if tried.fits:
                break
            for c in candidates:
                if c.source == "estimate" and tried.activation_bytes > estimate:
                    c.activation_bytes = c.activation_bytes * tried.activation_bytes // estimate
                    self._total(c)
        fitting = sorted((c for c in choices if c.fits), key=lambda c: c.source != "compiled")
        if fitting:
            fitting[0].recommended = True
        return Plan(
            candidates,
            device_signature(self.devices),
            self.memory,
            self._compiler(),
            self._overrides(fitting[0]) if fitting else {},
            None if fitting else self._devices_needed(candidates),
            self._is_whole_card,
        )

    def _overrides(self, c: Candidate) -> dict[str, Any]:
        own = (*(self.own_layout() or ("auto", 1, 1)), self.config.microbatches, self.remat)
        keys = ("strategy.name", "strategy.replicas", "strategy.tensor", "microbatches", "remat")
        new = (c.strategy, c.replicas, c.tensor, c.microbatches, c.remat)
        changes = {
            key: value for key, value, old in zip(keys, new, own, strict=True) if value != old
        }
        return changes | ({"remat": ",".join(c.remat) or None} if "remat" in changes else {})

    def _devices_needed(self, candidates: list[Candidate]) -> int | None:
        sharded = [c for c in candidates if (c.strategy, c.replicas, c.tensor) == ("fsdp", 1, 1)]
        shapes = self.engine.recipe.shapes
        params = trees.named(shapes.params)
        arrays = [
            *jax.tree.leaves(shapes),
            *(params[n] for n in self.engine.recipe.blueprint.trainable),
        ]
        for count in (2**i for i in range(len(self.devices).bit_length(), 15)):
            held = sum(
                trees.total_bytes(x) // (count if any(n % count == 0 for n in x.shape) else 1)
                for x in arrays
            )
            most = max(c.microbatches for c in sharded)
            rows = -(-self.config.batch_size // (count * most))
            least = min(
                self.activations(c.remat).peak_bytes(rows, Shares(1, True, 0)) for c in sharded
            )
            if held + least <= self.memory:
                return count
        return None

    def _compiler(self) -> str:
        platform = self.devices[0].platform
        if platform == "tpu":
            return f"XLA for TPU (libtpu {metadata.version('libtpu')})."
        name = f"XLA for {platform.upper()} (jax {jax.__version__})."
        if platform == "cpu":
            return f"{name} It is no guide to an accelerator: plan on one, or with --topology."
        return name
