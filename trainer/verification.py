"""Takes one step of a user's trainer in several ways, and says whether they agree and why not."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from meshfit import trees
from meshfit.cluster import hosts
from meshfit.configs.errors import UsageError
from meshfit.configs.validation import with_changes
from meshfit.data.shards import Shards
from meshfit.objective import Purpose, random_key
from meshfit.program import Program
from meshfit.reporting.summary import strategy_name
from meshfit.reporting.units import format_table, plural
from meshfit.state import State
from meshfit.strategies import check_strategy, registry
from meshfit.survey import REDUCED_ROWS, Survey

if TYPE_CHECKING:
    from meshfit.trainer import Trainer

_ROUNDING = 1e-4
_COUPLING = (
    "The loss couples examples, so it sees only one device's rows under pmap and one microbatch "
    "under accumulation. Use ctx.gather, with microbatches=1."
)
_PER_DEVICE_STATE = (
    "The model writes a variable from one device's rows, and those values are averaged. That is "
    "right for a mean only: write it from ctx.gather, or use another strategy."
)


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
        rows = [(c.name, str(c.gradients), str(c.state), c.verdict) for c in self.comparisons]
        table = format_table([("against one device", "gradients", "model state", "verdict"), *rows])
        causes = [f"{c.name}: {c.cause}" for c in self.comparisons if c.cause]
        end = "The strategies agree." if self.ok else "The strategies DISAGREE."
        return "\n".join([table, "", *causes, end])


def verify(trainer: "Trainer") -> Verification:
    """Compares the next step's gradients and model state on one device with those under each
    strategy and with microbatches. It changes nothing and writes nothing."""
    engine = trainer._engine
    if hosts.count() > 1:
        raise UsageError("verify compares with a single device. Run it in one process.")
    if len(engine.devices) < 2 and engine.devices[0].platform == "cpu":
        raise UsageError(
            "verify needs at least two devices. Use --cpu-devices 4, or JAX_NUM_CPU_DEVICES=4."
        )
    with engine.working():
        trials = _Trials(trainer)
        return Verification([trials.compare(way) for way in trials.ways()])


@dataclasses.dataclass(frozen=True)
class _Way:
    name: Any = "jit"
    microbatches: int = 1
    replicas: int = 1
    tensor: int = 1
    one_device: bool = False


Result = tuple[dict[str, np.ndarray], dict[str, np.ndarray]]
_REFERENCE = _Way(one_device=True)


class _Trials:
    def __init__(self, trainer: "Trainer") -> None:
        self.engine = trainer._engine
        self.state: State = trainer.state
        self.run = functools.cache(self._run)
        self.compiled = functools.cache(self._compile)
        blueprint = self.engine.recipe.blueprint
        self.has_statistics = any(map(blueprint.is_live_statistic, blueprint.variables))

    def ways(self) -> Iterator[_Way]:
        config, options = self.engine.config, self.engine.program.strategy.options
        own = _Way(options.name, 1, options.replicas, options.tensor)
        yield from dict.fromkeys([*map(_Way, ("jit", "pmap", "zero1", "fsdp")), own])
        if config.batch_size > 1:
            yield dataclasses.replace(own, microbatches=max(config.microbatches, 2))

    def config(self, way: _Way, **more: Any) -> ConfigDict:
        changes = {f"strategy.{k}": getattr(way, k) for k in ("name", "replicas", "tensor")}
        return with_changes(
            self.engine.config, {**changes, "microbatches": way.microbatches, **more}
        )

    def _compile(self, way: _Way, controlled: bool) -> tuple[Program, Any]:
        engine = self.engine
        config = self.config(way, **({"precision": "float32"} if controlled else {}))
        strategy = registry.make_strategy(
            config.strategy, engine.devices[: 1 if way.one_device else None]
        )
        program = Program(engine.recipe, strategy, config)

        def gradients(state: State, block: Any, extra: None) -> tuple[None, Any]:
            key = (
                _constant_key()
                if controlled
                else random_key(config.seed, Purpose.TRAIN, state.step)
            )
            shards = jax.tree.map(lambda x: x[:, 0], block)
            grads, written, _ = program.step.gradients(state, shards, key)
            variables = trees.named(state.variables) | written
            return None, (grads, {n: x for n, x in variables.items() if not trees.is_key(x)})

        shardings = dataclasses.replace(program.shardings, opt_state=None, ema=None)
        return program, strategy.compile(gradients, shardings, donate=False)

    def _run(self, way: _Way, controlled: bool = False, nudged: bool = False) -> Result:
        """`controlled` takes out what may rightly differ: random draws and bfloat16."""
        program, function = self.compiled(way, controlled)
        state = dataclasses.replace(self.state, opt_state=None, ema=None)
        if nudged:
            state = dataclasses.replace(state, params=_nudge(state.params))
        state = jax.device_put(
            state, dataclasses.replace(program.shardings, opt_state=None, ema=None)
        )
        shards = Shards(program.strategy, program.config.batch_size, way.microbatches)
        position = self.engine.progress.position
        with self.engine.splits.training_loader(shards, program.config, position) as loader:
            block, _ = next(loader.training_blocks(1, 1), (None, 0))
        if block is None:
            raise UsageError("verify needs a whole batch, but the 'train' stream has ended.")
        with jax.default_matmul_precision("highest"):
            return jax.device_get(function(state, block, None)[1])

    def agree(self, way: _Way, reference: _Way, controlled: bool) -> tuple[bool, bool]:
        """Whether the gradients, and the state, are as close as rounding explains."""
        expected = self.run(reference, controlled)
        sizes = [d.size for d in _differences(self.run(way, controlled), expected)]
        if controlled and max(sizes) > _ROUNDING:
            # Some models amplify rounding. See how much, by changing the weights' last bits.
            floor = _differences(self.run(reference, controlled, nudged=True), expected)
            limits = [max(_ROUNDING, min(10 * d.size, 0.05)) for d in floor]
            return sizes[0] <= limits[0], sizes[1] <= limits[1]
        return sizes[0] <= _ROUNDING, sizes[1] <= _ROUNDING

    def compare(self, way: _Way) -> Comparison:
        expected = self.run(_REFERENCE, False)
        if not all(np.isfinite(grad).all() for grad in expected[0].values()):
            raise UsageError("The gradient is not finite even on one device. Fix the loss first.")
        strategy = registry.make_strategy(self.config(way).strategy, self.engine.devices)
        name = f"{strategy_name(strategy)} on {len(strategy.devices)}"
        if way.microbatches > 1:
            name += f", {plural(way.microbatches, 'microbatch')}"
        try:
            gradients, state = _differences(self.run(way, False), expected)
        except UsageError as error:
            if way.microbatches in (1, self.engine.config.microbatches):
                raise
            return Comparison(name, "skipped", cause=str(error))
        verdict, cause = self._judge(way, exact=not (gradients.size or state.size))
        return Comparison(name, verdict, gradients, state, cause)

    def _judge(self, way: _Way, exact: bool) -> tuple[str, str]:
        if all(self.agree(way, _REFERENCE, controlled=False)):
            return "same" if exact else "rounding", ""
        gradients_agree, state_agrees = self.agree(way, _REFERENCE, controlled=True)
        if gradients_agree and state_agrees:
            if self._facts.is_random and (
                way.microbatches > 1 or registry.find(way.name).axis_name
            ):
                return "random draws", (
                    "Dropout and ctx.rngs draw independently for each device under pmap, and for "
                    "each microbatch. With every draw held fixed, it agrees."
                )
            return "rounding", ""
        alone = dataclasses.replace(_REFERENCE, microbatches=way.microbatches)
        if (
            way.microbatches > 1
            and (gradients_agree or self.has_statistics)
            and all(self.agree(way, alone, controlled=True))
        ):
            return "per microbatch", (
                "Batch statistics, and any variable that the model writes, are updated for each "
                "microbatch. It agrees with one device that uses as many."
            )
        try:
            if len(self.engine.devices) > 1:
                check_strategy(way.name, devices=[device.id for device in self.engine.devices])
        except AssertionError as error:
            return "DIFFERENT", f"The strategy breaks its contract: {error}"
        if gradients_agree:
            return "DIFFERENT", _PER_DEVICE_STATE
        return "DIFFERENT", REDUCED_ROWS if self._facts.reduces_rows else _COUPLING

    @functools.cached_property
    def _facts(self) -> Survey:
        return self.engine.survey(self.engine.example())


def _differences(got: Result, expected: Result) -> tuple[Difference, Difference]:
    def norm(x: Any) -> float:
        return float(np.nan_to_num(np.linalg.norm(np.asarray(x, np.complex128)), nan=np.inf))

    def gap(a: np.ndarray, b: np.ndarray) -> float:
        differ = a != b  # Equal infinities are no difference.
        return norm(a[differ].astype(np.complex128) - b[differ].astype(np.complex128))

    whole = norm([norm(grad) for grad in expected[0].values()]) or 1.0
    gradients = [Difference(gap(got[0][n], x) / whole, n) for n, x in expected[0].items()]
    state = [
        Difference(gap(got[1][n], x) / max(norm(x[np.isfinite(x)]), 1.0), n)
        for n, x in expected[1].items()
    ]
    return max(gradients, key=_size), max(state, key=_size, default=Difference())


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
