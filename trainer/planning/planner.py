"""Lists the ways to run, prunes them by arithmetic, and compiles the few that matter."""

import dataclasses
import functools
from collections.abc import Iterator
from importlib import metadata
from typing import Any, NamedTuple

import jax
from ml_collections import ConfigDict

from meshfit import trees
from meshfit.analysis.activations import Activations, Shares
from meshfit.analysis.analysis import Analysis
from meshfit.analysis.survey import choose_steps_per_call
from meshfit.cluster import hardware
from meshfit.configs.validation import with_changes
from meshfit.data.sources import Source
from meshfit.errors import UsageError
from meshfit.planning import costs, options
from meshfit.planning.compiling import compile_alone, compiled_peak, lower_step
from meshfit.planning.plans import Candidate, Choices, Plan
from meshfit.planning.topologies import absent_devices, absent_memory, refused_bytes
from meshfit.reporting.summary import device_signature, state_bytes
from meshfit.step import offloading
from meshfit.step.objective import class_name
from meshfit.step.program import Program
from meshfit.step.routes import Call
from meshfit.strategies import registry
from meshfit.strategies.arrangements import Arrangement, Widths
from meshfit.trees import Example

_MOST_COMPILES = 3


class Subject(NamedTuple):
    """What is planned for."""

    program: Program  # With the config, and the devices at hand.
    analysis: Analysis
    source: Source  # Of the training split.
    example: Example


class Planner:
    def __init__(
        self, subject: Subject, memory: int | None = None, topology: str | None = None
    ) -> None:
        self._unplaced, self.analysis, self._source, self.example = subject
        self.config, self.facts = subject.program.config, subject.analysis.survey(subject.example)
        self.devices = absent_devices(topology) if topology else subject.program.strategy.devices
        budget = memory or self.config.strategy.memory
        self.memory = budget or self._limit(topology is None)
        self._is_whole_card = not budget and bool(topology) and self.devices[0].platform == "gpu"
        self.remat = tuple(map(class_name, self.config.remat))
        # The config's own choices. The arrangement's strategy may be "auto".
        arrangement, offload = (
            Arrangement.of(self.config.strategy),
            tuple(sorted(set(self.config.offload))),
        )
        self.own = Choices(arrangement, self.config.microbatches, self.remat, offload)
        self.activations = functools.cache(self._activations)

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
            self._unplaced,
            with_changes(self.config, {"remat": remat, "offload": ()}),
            self.example,
            self.devices[0],
        )

    def program(self, choices: Choices) -> Program:
        config = with_changes(self.config, choices.changes)
        strategy = registry.make_strategy(config.strategy, self.devices)
        return self._unplaced.on(strategy, config)

    def _programs(self) -> Iterator[tuple[Arrangement, Program]]:
        own = self.own.arrangement
        for arrangement in options.arrangements(
            own, self.devices, self.facts, self.activations(()).shapes
        ):
            try:
                yield arrangement, self.program(Choices(arrangement))
            except UsageError:
                # Only the widths and replicas that we made up may fail to suit the model.
                if arrangement == own or arrangement.widths == Widths():
                    raise

    def candidates(self) -> list[Candidate]:
        """Best first: no last resort, the fewest microbatches, no remat, the least traffic."""
        block = self.activations(()).block_class()
        remats = dict.fromkeys([(), self.remat or ((block,) if block else ())])
        found: list[Candidate] = []
        for arrangement, program in self._programs():
            offloads = options.offloads(
                arrangement, self.own.arrangement, self.own.offload, self.devices
            )
            ways = [(r, o) for r in remats for o in offloads if r or "activations" not in o]
            found += self._estimates(arrangement, program, ways)
        for candidate in found:
            self._total(candidate)
        return sorted(found, key=lambda c: c.rank)

    def _estimates(
        self, arrangement: Arrangement, program: Program, ways: list[Any]
    ) -> Iterator[Candidate]:
        """For each number of microbatches, and each (remat, offload) pair of `ways`."""
        held, shards = state_bytes(program), program.strategy.shards
        shares, gradients = costs.shares(program), costs.gradient_bytes(program)
        examples = self.steps_per_call(program.config) * trees.total_bytes(self.example)
        movable = trees.bytes_per_device(offloading.movable(program.layout.opt_state))
        fetched = 2 * offloading.largest_turn(program.layout)  # On their way in, and out.
        for count in options.microbatch_counts(program, self.config.microbatches):
            rows = -(-self.config.batch_size // (shards * count))
            if (whole := self._held_whole(count, shares.stages)) is None:
                continue
            parts = count if shares.stages > 1 else 1
            traffic = costs.traffic_bytes(program, count, self.facts)
            for remat, offload in ways:
                moved = () if self.devices[0].platform == "cpu" else offload
                on_host = movable if "optimizer" in moved else 0
                peak = costs.expert_bytes(program) + self.activations(remat).peak_bytes(
                    rows * parts, shares, parts, "activations" in moved
                )
                yield Candidate(
                    arrangement,
                    microbatches=count,
                    remat=remat,
                    offload=offload,
                    parameter_bytes=held["parameters"],
                    optimizer_bytes=held["optimizer"] - on_host,
                    state_bytes=sum(held.values()) - on_host,
                    # With microbatches, a running sum lives beside the current gradient.
                    gradient_bytes=gradients * min(count + shares.stages - 1, 2),
                    activation_bytes=count * rows * examples
                    + whole // shards
                    + max(peak - gradients, fetched if on_host else 0),
                    traffic_bytes=traffic,
                )

    def _held_whole(self, microbatches: int, stages: int) -> int | None:
        """The bytes that the exact path would hold for the whole batch, with their cotangents.
        None if so many microbatches would save nothing, or be refused."""
        size = self.config.batch_size
        if microbatches == 1 or size == 1 or stages > 1:
            return 0
        call = Call.of("loss", True, self.example, size)
        if size % microbatches == 0 and not self.analysis.why_not_in_parts(call, max(size // 2, 1)):
            return 0
        is_own = microbatches == self.config.microbatches
        try:  # What is held does not depend on their number.
            cutting = self.analysis.rehearse(dataclasses.replace(call, microbatches=2))
        except UsageError:
            if is_own:
                raise
            return None
        return 2 * cutting.held_bytes if cutting.loops or is_own else None

    def _total(self, c: Candidate) -> None:
        c.peak_bytes = c.state_bytes + c.gradient_bytes + c.activation_bytes
        c.fits = c.peak_bytes <= self.memory

    def _compile(self, c: Candidate) -> None:
        program = self.program(c.choices)
        platform = self.devices[0].platform
        try:
            lowered = lower_step(program, self.example, self.steps_per_call(program.config))
            peak = compiled_peak(compile_alone(lowered, platform), platform)
        except jax.errors.JaxRuntimeError as error:
            # The TPU compiler refuses a program that is too large for the chip.
            if not hardware.is_out_of_memory(error):
                raise
            peak = max(refused_bytes(str(error)) or c.peak_bytes, self.memory + 1)
        # The compiler may reuse a gradient's memory before the last one is made.
        c.gradient_bytes = min(c.gradient_bytes, max(peak - c.state_bytes, 0))
        c.activation_bytes = max(peak - c.state_bytes - c.gradient_bytes, 0)
        c.source = "compiled"
        self._total(c)

    def steps_per_call(self, config: ConfigDict) -> int:
        return choose_steps_per_call(
            self.facts, config, self._source, self.example, self.devices[0].platform
        )

    def plan(self, candidates: list[Candidate], compile: bool = True) -> Plan:
        # pmap is never advised: it draws other random numbers, and saves nothing over jit.
        is_own = {id(c): c.choices == self.own for c in candidates}
        choices = sorted(
            (
                c
                for c in candidates
                if not registry.is_mapped(c.arrangement.strategy) or is_own[id(c)]
            ),
            key=lambda c: not is_own[id(c)],
        )
        for attempts_left in reversed(range(_MOST_COMPILES if compile else 0)):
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
        old, new = self.own.changes, c.choices.changes
        changes = {key: value for key, value in new.items() if value != old[key]}
        lists = changes.keys() & {"remat", "offload"}
        return changes | {key: ",".join(changes[key]) or None for key in lists}

    def _devices_needed(self, candidates: list[Candidate]) -> int | None:
        sharded = [c for c in candidates if c.arrangement == Arrangement(registry.LEANEST)]
        shapes = self._unplaced.shapes
        params = trees.named(shapes.params)
        arrays = [
            *jax.tree.leaves(shapes),
            *(params[n] for n in self._unplaced.trained),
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
