"""Lists the ways to run, estimates the memory of each, and compiles the few that matter."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from importlib import metadata
from typing import NamedTuple

import jax
from ml_collections import ConfigDict

from meshfit import trees
from meshfit.analysis.activations import Activations, Shares
from meshfit.analysis.analysis import Analysis
from meshfit.analysis.survey import choose_steps_per_call
from meshfit.cluster import hardware
from meshfit.configs.validation import auto_keys, before_choosing, with_changes
from meshfit.data.sources import Source
from meshfit.errors import UsageError
from meshfit.model.site import has_length
from meshfit.planning import costs
from meshfit.planning.compiling import compile_alone, compiled_peak, lower_step
from meshfit.planning.plans import JAX_SHARE, Candidate, Choices, Plan
from meshfit.planning.topologies import absent_devices, absent_memory, refused_bytes
from meshfit.planning.traffic import transfers
from meshfit.reporting.summary import device_signature, state_bytes
from meshfit.step import offloading
from meshfit.step.forms import form_for
from meshfit.step.objective import class_name
from meshfit.step.program import Program
from meshfit.step.routes import Call
from meshfit.strategies.arrangements import Arrangement, Widths
from meshfit.strategies.registry import BUILT_IN, LEANEST, is_mapped, make_strategy

_MOST_COMPILES = 3
# With this many microbatches for each stage, a pipeline idles for less than a fifth of the time.
_MICROBATCHES_PER_STAGE = 4


class Subject(NamedTuple):
    """What is planned for."""

    config: ConfigDict
    program: Program  # On the devices at hand.
    analysis: Analysis
    source: Source  # Of the training split.
    example: trees.Example


class Planner:
    """Plans for `memory` bytes on each device, of `topology` or else of those at hand.

    Attributes:
        auto_keys: The config's keys that are "auto".
        own: The config's own choices. Their strategy may be "auto".
        has_statistics: Whether microbatches would change what is learned.
    """

    def __init__(
        self, subject: Subject, memory: int | None = None, topology: str | None = None
    ) -> None:
        self._config, self._unplaced, self._analysis, self._source, self.example = subject
        config, self.auto_keys = before_choosing(self._config), auto_keys(self._config)
        self._survey = subject.analysis.survey(subject.example)
        self.has_statistics = self._survey.measures_batches or bool(subject.program.spec.statistics)
        self.devices = absent_devices(topology) if topology else subject.program.strategy.devices
        self._platform, budget = self.devices[0].platform, memory or config.strategy.memory
        self.memory = budget or self._limit(topology is None)
        self._is_whole_card = not budget and bool(topology) and self._platform == "gpu"
        self._usable = int(self.memory * (JAX_SHARE if self._is_whole_card else 1))
        remat, offload = (
            tuple(map(class_name, config.remat)),
            tuple(sorted(set(self._config.offload))),
        )
        self.own = Choices(Arrangement.of(config.strategy), config.microbatches, remat, offload)
        self._activations = functools.cache(self._trace_activations)

    def _limit(self, is_here: bool) -> int:
        local = [d for d in self.devices if d.process_index == jax.process_index()] or self.devices
        limit = hardware.memory_limit(local[0], len(local)) if is_here else absent_memory(local[0])
        if not limit:
            raise UsageError(
                f"The memory of a {local[0].device_kind} is not known. Set strategy.memory or "
                "--memory, as in 16GiB."
            )
        return limit

    def _trace_activations(self, remat: tuple[str, ...]) -> Activations:
        config = with_changes(self._config, {"remat": remat, "offload": ()})
        return Activations(self._unplaced, config, self.example, self.devices[0])

    def program(self, choices: Choices) -> Program:
        """The program with these choices, on the planned devices."""
        config = with_changes(self._config, choices.changes | {"strategy.memory": self._usable})
        return self._unplaced.on(make_strategy(config.strategy, self.devices), config)

    def steps_per_call(self, config: ConfigDict) -> int:
        survey, source = self._survey, self._source
        return choose_steps_per_call(survey, config, source, self.example, self._platform)

    def allows(self, choices: Choices) -> bool:
        """Whether the config may run so: these are its own choices, but for those left to us."""
        own, free = self.own, self.auto_keys
        return (
            self._allows_arrangement(choices.arrangement)
            and (
                choices.microbatches == own.microbatches
                or ("microbatches" in free and not self.has_statistics)
            )
            and (choices.remat == own.remat or "remat" in free)
            and choices.offload == own.offload
        )

    def _allows_arrangement(self, arrangement: Arrangement) -> bool:
        own = self.own.arrangement
        if own.strategy != "auto":
            return arrangement == own
        # Never pmap: it draws other random numbers, and saves nothing over jit.
        keeps_widths = own.widths.used.items() <= arrangement.widths.used.items()
        return keeps_widths and not is_mapped(arrangement.strategy)

    def candidates(self, only_allowed: bool = False) -> list[Candidate]:
        """An estimate for each way to run, in the order of `Candidate.rank`."""
        found: list[Candidate] = []
        for arrangement in dict.fromkeys(self._arrangements()):
            if only_allowed and not self._allows_arrangement(arrangement):
                continue
            try:
                program = self.program(Choices(arrangement))
            except UsageError:
                # Only the widths that the planner made up may fail to suit the model.
                if arrangement == self.own.arrangement or arrangement.widths == Widths():
                    raise
            else:
                found += self._estimates(arrangement, program)
        found = [c for c in found if not only_allowed or self.allows(c.choices)]
        return sorted(found, key=lambda c: c.rank)

    def _arrangements(self) -> Iterator[Arrangement]:
        """Each width alone, and `sequence` beside `experts`. Not every product, to stay quick."""
        own, count, survey = self.own.arrangement, len(self.devices), self._survey
        islands = len(set(map(costs.island, self.devices)))
        divisors = [n for n in range(2, count + 1) if count % n == 0]
        shapes = self._activations(()).shapes
        lengths = [n for n in divisors if any(has_length(shape, n) for shape in shapes)]
        if survey.heads:
            lengths = [n for n in divisors if math.gcd(*survey.heads) % n == 0]
        widths = [Widths(replicas=n) for n in (1, own.widths.replicas) if n < count]
        widths += [Widths(tensor=n) for n in (own.widths.tensor, 2, 4, 8)]
        widths += [Widths(sequence=n) for n in lengths]
        widths += [Widths(stages=n) for n in divisors if "stages" in survey.handed]
        if "experts" in survey.handed:
            widths += [Widths(experts=n) for n in divisors]
            widths += [Widths(sequence=n, experts=count // n) for n in lengths]
        if 1 < islands < count:  # The same again, with each gather inside a host or a slice.
            widths += [dataclasses.replace(each, replicas=islands) for each in widths]
        if own.strategy == "auto":  # And again, beside the config's own tensor and replicas.
            kept = {key: n for key, n in own.widths.used.items() if key not in own.widths.declared}
            widths += [dataclasses.replace(each, **kept) for each in widths]
        yield from map(Arrangement, BUILT_IN)
        yield from (Arrangement(LEANEST, each) for each in widths)
        if own.strategy != "auto":
            yield own
        elif own.widths.used:
            yield from (Arrangement(name, own.widths) for name in BUILT_IN if not is_mapped(name))

    def _savings(self, arrangement: Arrangement) -> list[tuple[tuple[str, ...], tuple[str, ...]]]:
        """The (remat, offload) pairs to try."""
        block = self._activations(()).block_class()
        remats = [(), self.own.remat or ((block,) if block else ())]
        offloads: list[tuple[str, ...]] = [()]
        if arrangement == self.own.arrangement or not is_mapped(arrangement.strategy):
            offloads.append(self.own.offload)
        if arrangement.strategy == LEANEST and self._platform != "cpu":
            offloads += [("activations",), ("optimizer",), ("activations", "optimizer")]
        pairs = ((r, o) for r in remats for o in offloads if r or "activations" not in o)
        return list(dict.fromkeys(pairs))

    def _estimates(self, arrangement: Arrangement, program: Program) -> Iterator[Candidate]:
        held, shards = state_bytes(program), program.strategy.shards
        shares, gradients = costs.shares(program), costs.gradient_bytes(program)
        is_far = costs.shards_across_islands(program)
        on_top = costs.expert_bytes(program) + costs.gathered_bytes(program)
        per_row = self.steps_per_call(program.config) * trees.total_bytes(self.example)
        movable = trees.bytes_per_device(offloading.movable(program.layout.opt_state))
        fetched = 2 * offloading.largest_turn(program.layout)  # On their way in, and out.
        # Try the counts of microbatches that divide a device's rows, and the powers of two.
        most, stages = -(-self._config.batch_size // shards), shares.stages
        least = min(most, _MICROBATCHES_PER_STAGE * stages) if stages > 1 else 1
        counts = {n for n in range(least, most + 1) if most % n == 0 or n.bit_count() == 1}
        for count in sorted({self.own.microbatches, most, *counts}):
            if (whole := self._held_whole(count) if stages == 1 else 0) is None:
                continue
            rows, in_flight = -(-most // count), count if stages > 1 else 1
            data = count * rows * per_row + whole // shards
            sent = costs.traffic(program, count, self._survey)
            for remat, offload in self._savings(arrangement):
                moved = () if self._platform == "cpu" else offload
                on_host = movable if "optimizer" in moved else 0
                peak = on_top + self._activations(remat).peak_bytes(
                    rows * in_flight, shares, in_flight, "activations" in moved
                )
                passes = bool(remat) + bool(whole)
                yield Candidate(
                    *Choices(arrangement, count, remat, offload),
                    parameter_bytes=held["parameters"],
                    optimizer_bytes=held["optimizer"] - on_host,
                    state_bytes=sum(held.values()) - on_host,
                    # Gradient accumulation holds a running sum beside the current gradient.
                    gradient_bytes=gradients * min(count + stages - 1, 2),
                    activation_bytes=data + max(peak - gradients, fetched if on_host else 0),
                    traffic_bytes=round(sum(sent)),
                    memory_bytes=self.memory,
                    gathers_across_hosts=is_far,
                    cost=costs.step_cost(program, count, self._survey, sent, passes),
                )

    def _held_whole(self, microbatches: int) -> int | None:
        """The bytes that the exact path would hold for the whole batch, with their cotangents.
        None if so many microbatches would save nothing, or be refused."""
        size, is_own = self._config.batch_size, microbatches == self.own.microbatches
        call = Call.of("loss", True, self.example, size)
        if microbatches == 1 or size == 1:
            return 0
        if size % microbatches == 0 and not self._analysis.why_not_in_parts(call, size // 2):
            return 0
        try:  # What is held does not depend on their number.
            cutting = self._analysis.rehearse(dataclasses.replace(call, microbatches=2))
        except UsageError:
            if is_own:
                raise
            return None
        return 2 * cutting.held_bytes if cutting.loops or is_own else None

    def _compile(self, c: Candidate) -> None:
        """Replaces a candidate's estimates by the compiler's figures."""
        program = self.program(c.choices)
        steps = self.steps_per_call(program.config)
        try:
            compiled = compile_alone(lower_step(program, self.example, steps), self._platform)
            peak = compiled_peak(compiled, self._platform)
            sent = sum(x.sent_bytes for x in transfers(compiled.as_text() or "", len(self.devices)))
            c.traffic_bytes = round(sent / (1 if form_for(self._platform).counts_steps else steps))
        except jax.errors.JaxRuntimeError as error:
            # The TPU compiler refuses a program that is too large for the chip.
            if not hardware.is_out_of_memory(error):
                raise
            peak = max(refused_bytes(str(error)) or c.peak_bytes, self.memory + 1)
        # The compiler may reuse a gradient's memory before the last one is made.
        c.gradient_bytes = min(c.gradient_bytes, max(peak - c.state_bytes, 0))
        c.activation_bytes = max(peak - c.state_bytes - c.gradient_bytes, 0)
        c.source = "compiled"

    def plan(self, candidates: list[Candidate], compile: bool = True) -> Plan:
        """Recommends the first candidate that fits, of those that the config allows if any does."""
        ranked = [c for c in candidates if self.allows(c.choices)]
        ranked += [c for c in candidates if not is_mapped(c.arrangement.strategy)]
        for attempts_left in reversed(range(_MOST_COMPILES)) if compile else ():
            # An estimate may be too high. While compiles remain, allow for that.
            hopeful = [c for c in ranked if c.source == "estimate" and c.fits_with(0.7)]
            if not hopeful:
                break
            tried = hopeful[0] if attempts_left else _safest(hopeful)
            estimate = tried.activation_bytes
            self._compile(tried)
            if tried.fits:
                break
            for c in candidates:  # If this estimate was too low, so are the others.
                if c.source == "estimate" and tried.activation_bytes > estimate:
                    c.activation_bytes = c.activation_bytes * tried.activation_bytes // estimate
        fitting = [c for c in ranked if c.fits]
        if best := min(fitting, key=lambda c: c.source != "compiled", default=None):
            best.recommended = True
        is_allowed = best and self.allows(best.choices)
        overrides = best.choices.overrides(self.own) if best and not is_allowed else {}
        chosen = best.choices.describe(self.auto_keys) if best and is_allowed else ""
        needed = None if best else self._devices_needed(candidates)
        about = device_signature(self.devices), self.memory, self._compiler()
        return Plan(
            candidates,
            *about,
            overrides,
            needed,
            is_whole_card=self._is_whole_card,
            chosen=chosen,
            own=self.own,
            has_statistics=self.has_statistics,
        )

    def plan_otherwise(self) -> Plan:
        """The plan among the candidates that the config does not allow."""
        candidates = self.candidates()
        plan = self.plan([c for c in candidates if not self.allows(c.choices)])
        needed = None if plan.best else self._devices_needed(candidates)
        return dataclasses.replace(plan, devices_needed=needed)

    def _devices_needed(self, candidates: list[Candidate]) -> int | None:
        """The least power of two of such devices on which FSDP would fit, if any."""
        sharded = [c for c in candidates if c.arrangement == Arrangement(LEANEST)]
        if not sharded:
            return None
        shapes, params = self._unplaced.shapes, trees.named(self._unplaced.shapes.params)
        arrays = [*jax.tree.leaves(shapes), *(params[name] for name in self._unplaced.trained)]
        for count in (2**i for i in range(len(self.devices).bit_length(), 15)):
            held = sum(
                trees.total_bytes(x) // (count if any(n % count == 0 for n in x.shape) else 1)
                for x in arrays
            )
            rows = -(-self._config.batch_size // (count * max(c.microbatches for c in sharded)))
            shares = Shares(weights_are_sharded=True, gradients=0)
            least = min(self._activations(c.remat).peak_bytes(rows, shares) for c in sharded)
            if held + least <= self.memory:
                return count
        return None

    def _compiler(self) -> str:
        if self._platform == "tpu":
            return f"XLA for TPU (libtpu {metadata.version('libtpu')})."
        name = f"XLA for {self._platform.upper()} (jax {jax.__version__})."
        if self._platform == "cpu":
            return f"{name} It is no guide to an accelerator: plan on one, or with --topology."
        return name


def _safest(ranked: list[Candidate]) -> Candidate:
    """The first candidate that fits by estimate, or else the first that is about the leanest."""
    least = min(c.peak_bytes for c in ranked)
    lean = next(c for c in ranked if c.peak_bytes <= 1.05 * least)
    return next((c for c in ranked if c.fits), lean)
