"""Takes one step of a user's trainer in several ways, and says whether they agree and why not."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from meshfit import trees
from meshfit.analysis.survey import Survey
from meshfit.cluster import hosts
from meshfit.configs.validation import with_changes
from meshfit.data.shards import Shards
from meshfit.data.splits import Splits
from meshfit.errors import UsageError
from meshfit.model.state import State
from meshfit.step.program import Program
from meshfit.step.random_keys import Purpose, random_key
from meshfit.strategies import check_strategy, registry
from meshfit.strategies.arrangements import Arrangement, Widths
from meshfit.units import format_table, plural


@dataclasses.dataclass(frozen=True)
class Difference:
    size: float = 0.0
    array: str = ""

    def __str__(self) -> str:
        return f"{self.size:.1e} {self.array}" if self.size else "0"


@dataclasses.dataclass(frozen=True)
class Comparison:
    """`verdict` is one of: same, rounding, random draws, per microbatch, skipped, DIFFERENT."""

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
    """Print it, or read `ok` and `comparisons`. It is true if `ok`."""

    comparisons: list[Comparison]

    @property
    def ok(self) -> bool:
        return all(c.verdict != "DIFFERENT" for c in self.comparisons)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        rows = [
            (c.name, str(c.gradients), str(c.state), str(c.metrics), c.verdict)
            for c in self.comparisons
        ]
        table = format_table(
            [("against one device", "gradients", "model state", "metrics", "verdict"), *rows]
        )
        causes = [f"{c.name}: {c.cause}" for c in self.comparisons if c.cause]
        end = "The strategies agree." if self.ok else "The strategies DISAGREE."
        return "\n".join([table, "", *causes, end])


_ROUNDING = 1e-4
_UNUSED: dict[str, Any] = dict.fromkeys(["opt_state", "ema", "ema_variables"])


def require_comparable(devices: Sequence[Any]) -> None:
    if hosts.count() > 1:
        raise UsageError("verify compares with a single device. Run it in one process.")
    if len(devices) < 2 and devices[0].platform == "cpu":
        raise UsageError(
            "verify needs at least two devices. Use --cpu-devices 4, or JAX_NUM_CPU_DEVICES=4."
        )


def verify(
    program: Program, state: State, splits: Splits, position: int, facts: Survey
) -> Verification:
    """Compares ways to take the step that `program` would take next, at `position`."""
    trials = _Trials(program, state, splits, position, facts)
    return Verification([trials.compare(way) for way in trials.ways()])


@dataclasses.dataclass(frozen=True)
class _Way:
    arrangement: Arrangement
    microbatches: int = 1
    one_device: bool = False


class Result(NamedTuple):
    """What one step comes to, each by name."""

    gradients: dict[str, np.ndarray]
    variables: dict[str, np.ndarray]
    metrics: dict[str, np.ndarray]


_REFERENCE = _Way(Arrangement("jit"), one_device=True)


class _Trials:
    def __init__(
        self, program: Program, state: State, splits: Splits, position: int, facts: Survey
    ) -> None:
        self.program, self.own_config = program, program.config
        self.devices = program.strategy.devices
        self.state, self.splits, self.position, self.facts = state, splits, position, facts
        self.run = functools.cache(self._run)
        self.compiled = functools.cache(self._compile)
        spec = self.program.spec
        self.has_statistics = any(map(spec.is_live_statistic, spec.variables))

    def ways(self) -> Iterator[_Way]:
        config, own = self.own_config, _Way(Arrangement.of(self.own_config.strategy))
        built_in = (_Way(Arrangement(name)) for name in registry.BUILT_IN)
        yield from dict.fromkeys([*built_in, *self._splits(), own])
        if config.batch_size > 1:
            yield dataclasses.replace(own, microbatches=max(config.microbatches, 2))

    def _splits(self) -> Iterator[_Way]:
        """Each width that the model's `meshfit.layers` are made for, at the least that suits."""
        count = len(self.devices)
        for key in sorted(self.facts.handed):
            for width in (n for n in range(2, count + 1) if count % n == 0):
                way = _Way(Arrangement(registry.LEANEST, Widths(**{key: width})))
                if key == "sequence" and math.gcd(*self.facts.heads) % width:
                    continue
                with contextlib.suppress(UsageError):
                    self.compiled(way, False)
                    yield way
                    break

    def config(self, way: _Way, **more: Any) -> ConfigDict:
        changes = {**way.arrangement.changes, "microbatches": way.microbatches, **more}
        is_own = way.arrangement == Arrangement.of(self.own_config.strategy) and not way.one_device
        changes["offload"] = self.own_config.offload if is_own else ()
        return with_changes(self.own_config, changes)

    def _compile(self, way: _Way, controlled: bool) -> tuple[Program, Any]:
        config = self.config(way, **({"precision": "float32"} if controlled else {}))
        strategy = registry.make_strategy(
            config.strategy, self.devices[: 1 if way.one_device else None]
        )
        program = self.program.on(strategy, config)
        step = program.step(self.facts.example)

        def gradients(state: State, block: Any, extra: None) -> tuple[None, Any]:
            key = (
                _constant_key()
                if controlled
                else random_key(config.seed, Purpose.TRAIN, state.step)
            )
            shards = jax.tree.map(lambda x: x[:, 0], block)
            grads: dict[str, Any] = {}
            metrics: dict[str, Any] = {}
            variables = trees.named(state.variables)
            for phase in self.program.phases:  # Each on the same weights, and whether due or not.
                arrays = state.model_arrays() | variables
                own, written, totals, collected = step.gradients(
                    phase, arrays, state.step, shards, key
                )
                grads |= {f"{phase.name} {name}".strip(): x for name, x in own.items()}
                variables |= written
                metrics |= totals.by_name() | trees.named(collected)
            variables = {name: x for name, x in variables.items() if not trees.is_key(x)}
            return None, Result(grads, variables, metrics)

        shardings = dataclasses.replace(program.shardings, **_UNUSED)
        return program, step.strategy.compile(gradients, shardings, donate=False)

    def _run(self, way: _Way, controlled: bool = False, nudged: bool = False) -> Result:
        """`controlled` takes out what may rightly differ: random draws and bfloat16."""
        program, function = self.compiled(way, controlled)
        state = dataclasses.replace(self.state, **_UNUSED)
        if nudged:
            state = dataclasses.replace(state, params=_nudge(state.params))
        state = jax.device_put(state, dataclasses.replace(program.shardings, **_UNUSED))
        shards = Shards(program.strategy, program.config.batch_size, way.microbatches)
        with self.splits.training_loader(shards, program.config, self.position) as loader:
            block, _ = next(loader.training_blocks(1, 1), (None, 0))
        if block is None:
            raise UsageError("verify needs a whole batch, but the 'train' stream has ended.")
        with jax.default_matmul_precision("highest"):
            return jax.device_get(function(state, block, None)[1])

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
        if not all(np.isfinite(grad).all() for grad in expected.gradients.values()):
            raise UsageError("The gradient is not finite even on one device. Fix the loss first.")
        name = f"{way.arrangement} on {len(self.devices)}"
        if way.microbatches > 1:
            name += f", {plural(way.microbatches, 'microbatch')}"
        try:
            gradients, state, metrics = _differences(self.run(way, False), expected)
        except UsageError as error:
            if way.microbatches in (1, self.own_config.microbatches):
                raise
            return Comparison(name, "skipped", cause=str(error))
        verdict, cause = self._judge(way, exact=not (gradients.size or state.size or metrics.size))
        return Comparison(name, verdict, gradients, state, cause, metrics)

    def _judge(self, way: _Way, exact: bool) -> tuple[str, str]:
        if all(self.agree(way, _REFERENCE, controlled=False)):
            return "same" if exact else "rounding", ""
        agreements = self.agree(way, _REFERENCE, controlled=True)
        if all(agreements):
            route = self.compiled(way, True)[0].training_route(self.facts.example)
            if self.facts.is_random and (way.microbatches > 1 or route.is_mapped):
                return "random draws", (
                    "Dropout and ctx.rngs draw independently for each device under pmap, and for "
                    "each microbatch. With every draw held fixed, it agrees."
                )
            return "rounding", ""
        alone = dataclasses.replace(_REFERENCE, microbatches=way.microbatches)
        if (
            way.microbatches > 1
            and self.has_statistics
            and all(self.agree(way, alone, controlled=True))
        ):
            return "per microbatch", (
                "Batch statistics are those of each microbatch. It agrees with one device that "
                "uses as many."
            )
        try:
            if len(self.devices) > 1:
                check_strategy(
                    way.arrangement.strategy, devices=[device.id for device in self.devices]
                )
        except AssertionError as error:
            return "DIFFERENT", f"The strategy breaks its contract: {error}"
        differing = (
            name for name, agrees in zip(Result._fields, agreements, strict=True) if not agrees
        )
        return "DIFFERENT", (
            f"The {' and '.join(differing)} differ. Look for code that gives another result each "
            "time that it is traced, such as a NumPy draw or a counter in loss."
        )


def _differences(got: Result, expected: Result) -> list[Difference]:
    """The largest in each of the three parts of a result."""

    def norm(x: Any) -> float:
        return float(np.nan_to_num(np.linalg.norm(np.asarray(x, np.complex128)), nan=np.inf))

    def gap(a: np.ndarray, b: np.ndarray) -> float:
        differ = (a != b) & ((a == a) | (b == b))  # Equal infinities, or two NaNs, are none.
        return norm(a[differ].astype(np.complex128) - b[differ].astype(np.complex128))

    whole = norm([norm(grad) for grad in expected.gradients.values()]) or 1.0
    found = [
        [Difference(gap(got.gradients[n], x) / whole, n) for n, x in expected.gradients.items()]
    ]
    for ours, theirs in zip(got[1:], expected[1:], strict=True):
        scales = {name: max(norm(x[np.isfinite(x)]), 1.0) for name, x in theirs.items()}
        found.append([Difference(gap(ours[n], x) / scales[n], n) for n, x in theirs.items()])
    return [max(each, key=_size, default=Difference()) for each in found]


def _size(difference: Difference) -> float:
    return difference.size


def _nudge(params: Any) -> Any:
    rng = np.random.default_rng(0)

    def nudge(x: np.ndarray) -> np.ndarray:
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return x
        size = 8 * float(jnp.finfo(x.dtype).eps) if x.dtype.itemsize > 2 else 0.01
        return (x * (1 + size * rng.uniform(-1, 1, x.shape))).astype(x.dtype)

    return jax.tree.map(nudge, jax.device_get(params))


@functools.cache
def _constant_generator() -> Any:
    """A generator whose every uniform draw is 0.1: dropout keeps all, and noise is a constant."""
    return jax.extend.random.define_prng_impl(
        key_shape=(1,),
        seed=lambda _: jnp.zeros(1, jnp.uint32),
        split=lambda key, shape: jnp.broadcast_to(key, (*shape, 1)),
        fold_in=lambda key, _: key,
        random_bits=lambda _, bits, shape: jnp.full(shape, 2**bits // 10, f"uint{bits}"),
        name="constant",
        tag="const",
    )


def _constant_key() -> jax.Array:
    return jax.random.key(0, impl=_constant_generator())
