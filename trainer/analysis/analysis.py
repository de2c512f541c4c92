"""Traces the user's code once for each shape of batch, to survey it and to choose its route.

Its rule for splitting a batch is: prove it, or take the exact path. Code is run on a part of the
batch only if that is proven to give the whole batch's result.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr
from ml_collections import ConfigDict

from meshfit import trees
from meshfit.analysis import broadcasts, reach
from meshfit.analysis.adapter_reads import refuse_direct_reads, refuse_unreached
from meshfit.analysis.cutting import Cutting
from meshfit.analysis.independence import KEY, ROWS, SHARED, Cause, Fact, Kind, prove
from meshfit.analysis.quantized_reads import refuse_reading_codes
from meshfit.analysis.survey import Survey, refuse_repeated_draws, survey
from meshfit.configs.patterns import is_selected
from meshfit.errors import UsageError, some_of
from meshfit.metrics.totals import Entry, Tally
from meshfit.model.lora import UP
from meshfit.model.policy import Findings
from meshfit.model.quantization import CODES
from meshfit.model.site import SKETCH
from meshfit.model.spec import Arrays, ModelSpec
from meshfit.step import jaxprs
from meshfit.step.objective import Inputs, Methods, Objective, side_by_side
from meshfit.step.routes import Call, Route
from meshfit.trees import Batch, Example, PyTree
from meshfit.units import format_bytes, plural


class _Results(NamedTuple):
    """What a traced method gives: as shapes, as facts, or as places among the jaxpr's outputs."""

    tally: Tally | None
    written: list[Arrays]  # By phase, in training.
    outputs: PyTree
    sums: Sequence[Any] = ()  # By phase, the terms of its loss.


@dataclasses.dataclass(frozen=True)
class _Trace:
    """One trace of `loss` or `outputs`, and what `Policy` found during it."""

    jaxpr: ClosedJaxpr  # It takes the batch, the model's arrays, the step and the key.
    shapes: _Results
    findings: list[Findings]

    def like_results(self, leaves: Sequence[object]) -> _Results:
        """Arranges one value for each output of the jaxpr as `_Results`."""
        return jax.tree.unflatten(jax.tree.structure(self.shapes), leaves)


class _Independence(NamedTuple):
    """A proof that a method gives the whole batch's result from parts of a certain size."""

    is_mappable: bool  # Whether it may also run per device, as under pmap.
    carried: tuple[str, ...]  # The batch statistics, which pass from one microbatch to the next.


class Analysis:
    """The cached traces and proofs of one model, loss and config. Nothing traced here is run."""

    def __init__(self, methods: Methods, spec: ModelSpec, config: ConfigDict) -> None:
        self._methods, self._spec, self._config = methods, spec, config
        self._trace = functools.cache(self._make_trace)
        self._prove = functools.cache(self._find_proof)
        self._survey = functools.cache(self._make_survey)
        self.route = functools.cache(self._find_route)
        self.rehearse = functools.cache(self._rehearse)

    # Traces.

    def _make_trace(self, call: Call, cutting: Cutting | None = None) -> _Trace:
        findings: list[Findings] = []
        objective = Objective(
            self._methods, self._spec, self._config, SKETCH, cut=cutting, record=findings
        )

        def run(batch: Batch, arrays: Arrays, step: jax.Array, key: jax.Array) -> _Results:
            inputs = Inputs(batch, step, key, call.training)
            if call.method == "outputs":
                return _Results(None, [], objective.outputs(arrays, inputs))
            tallies, written = zip(
                *(x.loss(arrays, inputs) for x in objective.phases()), strict=True
            )
            sums = [tally.sums for tally in tallies]
            return _Results(side_by_side(list(tallies)), list(written), None, sums)

        given = call.batch(), self._spec.abstract_arrays(), jax.ShapeDtypeStruct((), jnp.int32)
        key = jax.eval_shape(jax.random.key, 0)
        trace = _Trace(*jax.make_jaxpr(run, return_shape=True)(*given, key), findings)
        if self._spec.quantized and not cutting:
            kernels = {f"{path}/{CODES}": path for path in self._spec.quantized}
            refuse_reading_codes(trace.jaxpr, [*map(kernels.get, sorted(given[1])), None, None])
        if self._spec.adapted and not cutting and (call.training or call.method == "outputs"):
            own = set(self._spec.adapted) - set(self._spec.tied)
            layers = {trees.path_of(layer, "kernel"): layer for layer in own}
            owners = [layers.get(self._spec.whole_path(name)) for name in sorted(given[1])]
            refuse_direct_reads(jaxprs.without_dead_code(trace.jaxpr.jaxpr), [*owners, None, None])
        return trace

    def _whole(self, call: Call) -> _Trace:
        return self._trace(call.alone())

    def _changed_by_loss(self, call: Call) -> list[list[str]]:
        """By phase, the arrays that it changes. Flax's transforms write others back unchanged."""
        trace = self._whole(call)
        names = dict(enumerate(sorted(self._spec.abstract_arrays()), len(call.fields)))
        copies = [names.get(i, "") if i else "" for i in jaxprs.copied_inputs(trace.jaxpr)]
        written = trace.like_results(copies).written
        return [[name for name, source in each.items() if source != name] for each in written]

    def _refuse_written_parameters(self, call: Call) -> None:
        """Raises if the loss changes a parameter."""
        trace, parameters = self._whole(call), set(self._spec.parameters)
        if not any(parameters.intersection(written) for written in trace.shapes.written):
            return
        for written in self._changed_by_loss(call):
            if changed := [name for name in written if name in parameters]:
                raise UsageError(
                    f"loss() wrote to the parameter {some_of(changed)}, which only the optimizer "
                    "and after_update may do. Do it in after_update, or keep the value in an "
                    "nnx.Variable that is not an nnx.Param."
                )

    def _refuse_idle_adapters(self, call: Call) -> None:
        trace, adapted = self._whole(call), self._spec.adapted
        tally = trace.like_results(range(len(trace.jaxpr.out_avals))).tally
        if tally and adapted:
            behind = jaxprs.inputs_behind(trace.jaxpr.jaxpr, [int(tally.sums)])[len(call.fields) :]
            read = set(itertools.compress(sorted(self._spec.abstract_arrays()), behind))
            reached = [layer for layer in adapted if trees.path_of(layer, UP) in read]
            refuse_unreached(adapted, reached, bool(self._config.lora.targets))

    # What a trace shows.

    def survey(self, example: Example) -> Survey:
        """The `Survey` of a training step on examples of this shape."""
        return self._survey(Call.of("loss", True, example, self._config.batch_size))

    def _make_survey(self, call: Call) -> Survey:
        trace = self._whole(call)
        refuse_repeated_draws(trace.jaxpr)
        self._refuse_written_parameters(call)
        self._refuse_idle_adapters(call)
        return survey(
            self._spec,
            self._config,
            jax.tree.unflatten(call.structure, call.fields),
            trace.jaxpr,
            trace.findings,
            self.entries(call),
            [*self._idle_arrays(call), *(x.describe() for x in self._broadcasts(call))],
        )

    def _idle_arrays(self, call: Call) -> Iterator[str]:
        """Warns of the arrays that look as if they will learn, and will not."""
        trace, spec, phases = self._whole(call), self._spec, self._methods.make_phases()
        names = dict(enumerate(sorted(spec.abstract_arrays()), len(call.fields)))
        outputs = trace.like_results(range(len(trace.jaxpr.out_avals))).sums
        patterns = [phase.trains for phase in phases.values()] if phases else [None]
        trained, learning, used = set[str](), set[str](), set[str | None]()
        for output, trains in zip(outputs, patterns, strict=True):
            own = {name for name in spec.trainable if trains is None or is_selected(trains, name)}
            reached = set(map(names.get, reach.inputs_reached(trace.jaxpr, [output])))
            trained, learning, used = trained | own, learning | (own & reached), used | reached
        bare = (name for name in spec.variables if spec.slots[name].is_plain and name in used)
        idle = {name for name in trained - learning if all(spec.slots[name].shape)}
        plain = set(filter(self._would_train, bare))
        moved = self._assigned(call) if idle or plain else set()
        return reach.describe(sorted(idle - moved), sorted(plain - moved))

    def _would_train(self, path: str) -> bool:
        """Whether the config would train a parameter at `path`."""
        config = self._config
        if config.lora.rank:
            return is_selected(config.lora.train, path)
        return not is_selected(config.freeze, path)

    def _assigned(self, call: Call) -> set[str]:
        """The arrays that the user's code moves by itself, as it does a target network's."""
        objective = Objective(self._methods, self._spec, self._config, SKETCH)
        arrays, step = self._spec.abstract_arrays(), jax.ShapeDtypeStruct((), jnp.int32)
        after_update = jax.eval_shape(objective.after_update, arrays, step)
        return set(after_update).union(*self._changed_by_loss(call))

    def _broadcasts(self, call: Call) -> list[broadcasts.Broadcast]:
        """Where rows are paired by mistake. A second trace tells rows from as many features."""
        found = dict.fromkeys(broadcasts.find(self._whole(call).jaxpr, call.rows))
        if not found:
            return []
        try:
            doubled = self._whole(dataclasses.replace(call, rows=2 * call.rows))
        except Exception:  # The loss takes only its own batch size, so the guess has to do.
            return [x for x in found if x.size == call.rows]
        again = set(broadcasts.find(doubled.jaxpr, call.rows))
        return [x for x in found if x._replace(size=2 * x.size) in again]

    def entries(self, call: Call) -> tuple[Entry, ...]:
        """The metrics that the loss gives."""
        tally = self._whole(call).shapes.tally
        return tally.totals.entries if tally else ()

    def fields_read(self, call: Call) -> set[str]:
        """The names of the batch's fields that any result depends on."""
        jaxpr = self._whole(call).jaxpr.jaxpr
        behind = jaxprs.inputs_behind(jaxpr, range(len(jaxpr.outvars)))
        return set(itertools.compress(trees.named(call.batch()), behind))

    # How a batch may be split.

    def why_not_in_parts(self, call: Call, rows: int) -> Cause | None:
        """Why the method may not be given `rows` rows at a time, or None if it may."""
        found = self._prove(call.alone(), rows)
        return found if isinstance(found, Cause) else None

    def _find_proof(self, call: Call, rows: int) -> _Independence | Cause:
        whole, spec = self._trace(call), self._spec
        if rows == call.rows:
            return _Independence(True, ())
        scale = Fact(Kind.SHARED, is_scale=True)
        arrays = sorted(self._spec.abstract_arrays())
        inputs = [scale if name in spec.overwritten else SHARED for name in arrays]
        proof = prove(
            lambda size: self._trace(dataclasses.replace(call, rows=size)).jaxpr,
            call.rows,
            rows,
            [*[ROWS] * len(call.fields), *inputs, SHARED, KEY],
            call.training,
        )
        if isinstance(proof, Cause):
            return proof
        facts = whole.like_results(proof.facts)
        written: list[Any] = [x for each in facts.written if call.training for x in each.items()]
        if cause := next(_faults(facts, written), None):
            return cause
        return _Independence(
            proof.is_mappable and not any(found.has_own_batch_norm for found in whole.findings),
            tuple(dict.fromkeys(name for name, fact in written if fact.is_statistic)),
        )

    def _find_route(self, call: Call) -> Route:
        route = self._choose_route(call)
        prints = call.training and bool(self._whole(call).jaxpr.effects)
        return dataclasses.replace(route, prints=prints)

    def _choose_route(self, call: Call) -> Route:
        """The quickest route that is proven to give the whole batch's result on one device."""
        rows, count, devices = call.rows, min(call.microbatches, call.rows), call.mapped_over
        if call.training:
            self._survey(call.alone())
        if call.is_pipeline and count > 1:
            cutting = self.rehearse(call)
            causes = (
                f"a {name} goes through in one part, since {why}"
                for name, why in cutting.causes.items()
            )
            return Route(rows, cut=dataclasses.replace(cutting), note=next(causes, ""))
        if count == 1 and devices <= 1:
            return Route(rows, is_mapped=bool(devices))
        found: _Independence | Cause = Cause(f"{count} microbatches do not divide {rows} rows")
        if rows % count == 0 and (call.training or count == 1):
            found = self._prove(call.alone(), rows // count // max(devices, 1))
            if devices and isinstance(found, _Independence) and not found.is_mappable:
                return self.route(dataclasses.replace(call, mapped_over=0))
        if isinstance(found, _Independence):
            return Route(rows, bool(devices), count, found.carried, self._has_fixed_weights(call))
        if count == 1:
            return Route(rows, note=f"{found}. So the step is compiled as under jit.")
        cutting = self.rehearse(call)
        return Route(rows, cut=dataclasses.replace(cutting), note=f"{found}. {_cost(cutting)}")

    def _has_fixed_weights(self, call: Call) -> bool:
        trace = self._whole(call)
        tally = trace.like_results(range(len(trace.jaxpr.out_avals))).tally
        return not (tally and any(jaxprs.inputs_behind(trace.jaxpr.jaxpr, [int(tally.weights)])))

    def _rehearse(self, call: Call) -> Cutting:
        """Traces the exact path with microbatches, to learn what it cuts and what it holds."""
        self._whole(call)  # Its errors are the user's own.
        count = min(call.microbatches, call.rows)
        # FP8's scales come back as gradients, which must not be added up.
        cuts_calls = not (call.training and self._spec.overwritten)
        cutting = Cutting(count, call.training, call.is_pipeline, cuts_calls)
        with contextlib.suppress(jax.errors.UnexpectedTracerError):
            constants = self._make_trace(call, cutting).jaxpr.consts
            if not any(isinstance(x, jax.core.Tracer) for x in constants):
                return cutting
        # A call leaves arrays in a list outside it, as a hook does.
        self._make_trace(call, cutting := Cutting(count, call.training, call.is_pipeline, False))
        return cutting


def _faults(facts: _Results, written: Sequence[tuple[str, Fact]]) -> Iterator[Cause]:
    """Why results that are computed from parts of the batch would not make up the whole's."""
    tally: Any = facts.tally
    for fact in (tally.sums, tally.weights, tally.totals.values) if tally else ():
        if not fact.adds_up:
            yield fact.cause or Cause("a metric does not add up over rows")
    for fact in jax.tree.leaves((facts.outputs, tally and tally.collected)):
        if fact.kind is not Kind.ROWS or fact.row_axis != ROWS.row_axis:
            yield fact.cause or Cause("a result does not have its rows in order")
    for name, fact in written:
        if fact.kind is not Kind.SHARED or fact.is_random:
            yield Cause(f"it writes {name}", fact.cause.equations if fact.cause else ())


def _cost(cutting: Cutting) -> str:
    if not cutting.loops:
        cost = "None of the work can be cut, so microbatches save no memory."
    else:
        cost = (
            f"So the loss sees the whole batch, and its work is cut into "
            f"{plural(cutting.count, 'microbatch')}. That costs one more forward pass, and "
            f"{format_bytes(cutting.held_bytes)} for the whole batch."
        )
    uncut = (f" {name} is not cut as a whole, since {why}." for name, why in cutting.causes.items())
    if cutting.has_uncut_statistics:
        cost += (
            " A BatchNorm whose input lacks some of the batch's rows measures all of that input."
        )
    return cost + next(uncut, "")
