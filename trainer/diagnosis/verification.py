"""Takes one step of a user's trainer in several ways, and says whether they agree and why not."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from meshfit import trees
from meshfit.analysis.survey import Survey
from meshfit.cluster import hosts
from meshfit.configs.validation import with_changes
from meshfit.data.shards import Shards
from meshfit.data.splits import Splits
from meshfit.errors import UsageError
from meshfit.model.state import State
from meshfit.step.half_precision import can_be_lowered
from meshfit.step.program import Program
from meshfit.step.random_keys import Purpose, random_key
from meshfit.strategies import check_strategy, registry
from meshfit.strategies.arrangements import Arrangement, Widths
from meshfit.trees import Batch, PyTree
from meshfit.units import format_table, plural


@dataclasses.dataclass(frozen=True)
class Difference:
    """The largest relative difference in some arrays, and the array that has it."""

    size: float = 0.0
    array: str = ""

    def __str__(self) -> str:
        return f"{self.size:.1e} {self.array}" if self.size else "0"


@dataclasses.dataclass(frozen=True)
class Comparison:
    """How one way to take the step differs from one device. docs/exactness.md has the verdicts."""

    name: str
    verdict: str
    # The largest difference in one array's gradient, over the global norm of all gradients.
    gradients: Difference = Difference()
    # The largest difference in one variable, over its norm or 1, whichever is more.
    state: Difference = Difference()
    cause: str = ""
    # The same for the totals, or the collected rows, of one metric.
    metrics: Difference = Difference()


@dataclasses.dataclass(frozen=True, repr=False)
class Verification:
    """What `verify` found. Print it, or read `ok` and `comparisons`. It is true if `ok`."""

    comparisons: list[Comparison]

    @property
    def ok(self) -> bool:
        return all(c.verdict != "DIFFERENT" for c in self.comparisons)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        rows = [("against one device", "gradients", "model state", "metrics", "verdict")]
        for c in self.comparisons:
            rows.append((c.name, str(c.gradients), str(c.state), str(c.metrics), c.verdict))
        causes = [f"{c.name}: {c.cause}" for c in self.comparisons if c.cause]
        end = "The strategies agree." if self.ok else "The strategies DISAGREE."
        return "\n".join([format_table(rows), "", *causes, end])


_ROUNDING = 1e-4
# The fields of the state that a gradient does not need.
_UNUSED: dict[str, Any] = dict.fromkeys(["opt_state", "remainders", "ema", "ema_variables"])


def require_comparable(devices: Sequence[jax.Device]) -> None:
    """Raises `UsageError` unless `verify` can run here."""
    if hosts.count() > 1:
        raise UsageError("verify compares with a single device. Run it in one process.")
    if len(devices) < 2 and devices[0].platform == "cpu":
        raise UsageError(
            "verify needs at least two devices. Use --cpu-devices 4, or JAX_NUM_CPU_DEVICES=4."
        )


class _Way(NamedTuple):
    """A way to take the step."""

    arrangement: Arrangement
    microbatches: int = 1
    one_device: bool = False


class _Result(NamedTuple):
    """What one step comes to, as dicts of arrays by name."""

    gradients: PyTree
    variables: PyTree
    metrics: PyTree


_REFERENCE = _Way(Arrangement("jit"), one_device=True)


def verify(
    program: Program, state: State, splits: Splits, position: int, data: trees.Json, survey: Survey
) -> Verification:
    """Compares ways to take the step that `program` would take next, at `position` in the data.

    `data` is the `Splits.state` there.
    """
    trials = _Trials(program, dataclasses.replace(state, **_UNUSED), splits, position, data, survey)
    trials.lower_loss_scale()
    return Verification([trials.compare(way) for way in trials.ways()])


class _Trials:
    """Takes one step in several ways. A *controlled* trial leaves out what may rightly differ: it
    runs in float32, and holds every random draw at a constant."""

    def __init__(
        self,
        program: Program,
        state: State,
        splits: Splits,
        position: int,
        data: trees.Json,
        survey: Survey,
    ) -> None:
        self.program, self.config, self.devices = program, program.config, program.strategy.devices
        self.state, self.splits, self.position, self.survey = state, splits, position, survey
        self.data = data
        self.own = Arrangement.of(self.config.strategy)
        self.run, self.compiled = functools.cache(self._run), functools.cache(self._compile)

    def lower_loss_scale(self) -> None:
        """Under float16, training would skip steps until its loss scale fits. So does this."""
        while self.config.precision == "float16" and can_be_lowered(self.state.loss_scale):
            fits = _is_finite(self._run(_REFERENCE, False))
            # Once more than it takes, since other layouts add up other partial sums.
            self.state = dataclasses.replace(self.state, loss_scale=self.state.loss_scale / 4)
            if fits:
                break

    def ways(self) -> Iterator[_Way]:
        arrangements = *map(Arrangement, registry.BUILT_IN), *self._with_widths(), self.own
        yield from map(_Way, dict.fromkeys(arrangements))
        if self.config.batch_size > 1:
            yield _Way(self.own, max(self.config.microbatches, 2))

    def _with_widths(self) -> Iterator[Arrangement]:
        """FSDP with each width that the model's `meshfit.layers` use, at the least that suits."""
        count = len(self.devices)
        for key in sorted(self.survey.handed):
            whole = math.gcd(count, *self.survey.heads) if key == "sequence" else count
            for width in (n for n in range(2, count + 1) if whole % n == 0):
                arrangement = Arrangement(registry.LEANEST, Widths(**{key: width}))
                with contextlib.suppress(UsageError):
                    self.compiled(_Way(arrangement), False)
                    yield arrangement
                    break

    def _compile(self, way: _Way, controlled: bool) -> tuple[Program, Callable[..., PyTree]]:
        changes = way.arrangement.changes | {"microbatches": way.microbatches}
        if way.arrangement != self.own or way.one_device:
            changes["offload"] = ()
        if controlled:
            changes["precision"] = "float32"
        config = with_changes(self.config, changes)
        devices = self.devices[:1] if way.one_device else self.devices
        program = self.program.on(registry.make_strategy(config.strategy, devices), config)
        step = program.step(self.survey.example)

        def gradients(state: State, block: Batch, extra: None) -> tuple[None, _Result]:
            key = random_key(config.seed, Purpose.TRAIN, state.step)
            key = constant_key() if controlled else key
            shards = jax.tree.map(lambda x: x[:, 0], block)
            grads, variables, metrics = {}, trees.named(state.variables), {}
            for phase in program.phases:  # Each on the same weights, and whether due or not.
                arrays = state.model_arrays() | variables
                own, written, totals, kept = step.gradients(phase, state, arrays, shards, key)
                grads.update({f"{phase.name} {name}".strip(): x for name, x in own.items()})
                variables.update(written)
                metrics.update(totals.by_name() | trees.named(kept))
            variables = {name: x for name, x in variables.items() if not trees.is_key(x)}
            return None, _Result(grads, variables, metrics)

        shardings = dataclasses.replace(program.shardings, **_UNUSED)
        return program, step.strategy.compile(gradients, shardings, donate=False)

    def _run(self, way: _Way, controlled: bool, nudged: bool = False) -> _Result:
        (program, function), state = self.compiled(way, controlled), self.state
        if nudged:
            state = dataclasses.replace(state, params=_nudge(state.params))
        state = jax.device_put(state, dataclasses.replace(program.shardings, **_UNUSED))
        shards = Shards(program.strategy, program.config.batch_size, way.microbatches)
        with self.splits.training_loader(
            shards, program.config, self.position, self.data
        ) as loader:
            block, _ = next(loader.training_blocks(1, 1), (None, 0))
        if block is None:
            raise UsageError("verify needs a whole batch, but the 'train' stream has ended.")
        with jax.default_matmul_precision("highest"):
            _, result = function(state, block, None)
        return jax.device_get(result)

    def agree(self, way: _Way, reference: _Way, controlled: bool) -> list[bool]:
        """Whether the gradients, the variables and the metrics differ by rounding alone."""
        expected = self.run(reference, controlled)
        sizes = [d.size for d in _differences(self.run(way, controlled), expected)]
        if controlled and max(sizes) > _ROUNDING:
            # Some models amplify rounding. See how much, by changing the weights' last bits.
            floor = _differences(self.run(reference, controlled, nudged=True), expected)
            limits = [max(_ROUNDING, min(10 * d.size, 0.05)) for d in floor]
            return [size <= limit for size, limit in zip(sizes, limits, strict=True)]
        return [size <= _ROUNDING for size in sizes]

    def compare(self, way: _Way) -> Comparison:
        expected = self.run(_REFERENCE, False)
        if not _is_finite(expected):
            raise UsageError("The gradient is not finite even on one device. Fix the loss first.")
        name = f"{way.arrangement} on {len(self.devices)}"
        if way.microbatches > 1:
            name += f", {plural(way.microbatches, 'microbatch')}"
        try:
            gradients, state, metrics = _differences(self.run(way, False), expected)
        except UsageError as error:
            if way.microbatches in (1, self.config.microbatches):
                raise
            return Comparison(name, "skipped", cause=str(error))
        verdict, cause = self._judge(way, exact=not (gradients.size or state.size or metrics.size))
        return Comparison(name, verdict, gradients, state, cause, metrics)

    def _judge(self, way: _Way, exact: bool) -> tuple[str, str]:
        if all(self.agree(way, _REFERENCE, controlled=False)):
            return "same" if exact else "rounding", ""
        agreements = self.agree(way, _REFERENCE, controlled=True)
        if all(agreements):
            program, _ = self.compiled(way, True)
            route = program.training_route(self.survey.example)
            if self.survey.is_random and (way.microbatches > 1 or route.is_mapped):
                return "random draws", (
                    "Dropout and ctx.rngs draw independently for each device under pmap, and for "
                    "each microbatch. With every draw held fixed, it agrees."
                )
            return "rounding", ""
        alone, spec = _REFERENCE._replace(microbatches=way.microbatches), self.program.spec
        has_statistics = any(map(spec.is_live_statistic, spec.variables))
        if way.microbatches > 1 and has_statistics and all(self.agree(way, alone, controlled=True)):
            return "per microbatch", (
                "Batch statistics are those of each microbatch. It agrees with one device that "
                "uses as many."
            )
        try:
            if len(self.devices) > 1:
                check_strategy(way.arrangement.strategy, devices=[d.id for d in self.devices])
        except AssertionError as error:
            return "DIFFERENT", f"The strategy breaks its contract: {error}"
        differing = (name for name, ok in zip(_Result._fields, agreements, strict=True) if not ok)
        return "DIFFERENT", (
            f"The {' and '.join(differing)} differ. Look for code that gives another result each "
            "time that it is traced, such as a NumPy draw or a counter in loss."
        )


def _differences(got: _Result, expected: _Result) -> list[Difference]:
    """The largest difference in the gradients, in the variables and in the metrics."""

    def norm(x: ArrayLike | list[float]) -> float:
        return float(np.nan_to_num(np.linalg.norm(np.asarray(x, np.complex128)), nan=np.inf))

    def gap(a: np.ndarray, b: np.ndarray) -> float:
        differ = (a != b) & ((a == a) | (b == b))  # Equal infinities, or two NaNs, are none.
        return norm(a[differ].astype(np.complex128) - b[differ].astype(np.complex128))

    whole = norm([norm(grad) for grad in expected.gradients.values()]) or 1.0

    def largest(ours: PyTree, theirs: PyTree, scale: float | None = None) -> Difference:
        scales = {name: scale or max(norm(x[np.isfinite(x)]), 1.0) for name, x in theirs.items()}
        each = (Difference(gap(ours[name], x) / scales[name], name) for name, x in theirs.items())
        return max(each, key=lambda difference: difference.size, default=Difference())

    return list(map(largest, got, expected, (whole, None, None)))


def _nudge(params: PyTree) -> PyTree:
    """`params`, with the last bits of each float changed at random."""
    rng = np.random.default_rng(0)

    def nudge(x: np.ndarray) -> np.ndarray:
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return x
        size = 8 * float(jnp.finfo(x.dtype).eps) if x.dtype.itemsize > 2 else 0.01
        return (x * (1 + size * rng.uniform(-1, 1, x.shape))).astype(x.dtype)

    return jax.tree.map(nudge, jax.device_get(params))


_CONSTANT_GENERATOR = jax.extend.random.define_prng_impl(
    key_shape=(1,),
    seed=lambda _: jnp.zeros(1, jnp.uint32),
    split=lambda key, shape: jnp.broadcast_to(key, (*shape, 1)),
    fold_in=lambda key, _: key,
    random_bits=lambda _, bits, shape: jnp.full(shape, 2**bits // 10, f"uint{bits}"),
    name="constant",
    tag="const",
)


def constant_key() -> jax.Array:
    """A key whose every uniform draw is 0.1: dropout keeps all, and noise is a constant."""
    return jax.random.key(0, impl=_CONSTANT_GENERATOR)


def _is_finite(result: _Result) -> bool:
    return all(np.isfinite(grad).all() for grad in result.gradients.values())
