"""Checks that a strategy keeps the contract, against arithmetic done in NumPy."""

from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from meshfit.configs.defaults import default_config
from meshfit.configs.validation import with_changes
from meshfit.strategies.contract import ArrayInfo, Role, Strategy
from meshfit.strategies.registry import make_strategy
from meshfit.trees import PyTree

_AWKWARD_SHAPES = [(), (1,), (0, 4), (7,), (1001, 1003), (50257, 768), (3, 3, 16, 32)]


def check_strategy(strategy: str | type[Strategy], **options: Any) -> None:
    """Raises `AssertionError`, naming the method at fault, unless `strategy` keeps the contract.

    Args:
        strategy: A registered name, "module:Class", or the class.
        **options: Keys of `config.strategy`. The trial model has the parameters "up/kernel"
            (24 × 48) and "down/kernel" (48 × 24), annotated for tensor parallelism.
    """
    changes = {f"strategy.{key}": value for key, value in {"name": strategy, **options}.items()}
    built = make_strategy(with_changes(default_config(), changes).strategy)
    ids = sorted(device.id for device in built.devices)
    advice = "Set JAX_NUM_CPU_DEVICES=8 before importing jax."
    _require(len(ids) > 1, f"The check needs several devices. {advice}")
    in_mesh = sorted(device.id for device in built.mesh.devices.flat)
    _require(in_mesh == ids, "make_mesh must use each of self.devices once.")
    for role in get_args(Role):
        for shape in _AWKWARD_SHAPES:
            array = ArrayInfo("odd/kernel", shape, np.dtype("float32"), role)
            try:
                same = built.sharding(array) == built.sharding(array)
            except ValueError as error:
                raise AssertionError(str(error)) from None
            _require(same, "layout must be a pure function of its argument.")
    _check_axis_name(built)
    _check_steps(built)


def _require(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _close(got: ArrayLike, expected: np.ndarray, message: str) -> None:
    got = np.asarray(got)
    _require(got.shape == expected.shape and np.allclose(got, expected, 1e-3, 1e-4), message)


def _check_axis_name(strategy: Strategy) -> None:
    """Checks `axis_name` against what `compile` does. BatchNorm and random draws rely on it."""
    count, name = strategy.shards, strategy.axis_name

    def look(state: PyTree, shards: jax.Array, extra: None) -> tuple[None, jax.Array]:
        if name is None:
            _require(
                len(shards) == count,
                f"compile gives each device's code {len(shards)} of the {count} shards, so "
                "axis_name must name the axis that it maps over.",
            )
            return None, jnp.zeros(())
        message = f"axis_name is {name!r}, so compile must map over that axis, a shard at a time."
        try:
            _require(jax.lax.axis_size(name) == count and len(shards) == 1, message)
        except NameError:
            raise AssertionError(message) from None
        return None, jax.lax.psum(jnp.abs(shards[0] - jax.lax.axis_index(name)), name)

    state = _place(np.zeros((), np.float32), strategy.replicated)
    numbers = _place(np.arange(count, dtype=np.float32), strategy.batch_sharding)
    _, misplaced = strategy.compile(look, strategy.replicated, donate=False)(state, numbers, None)
    _close(misplaced, np.zeros(()), "Index i along axis_name must be given shard i.")


def _check_steps(strategy: Strategy) -> None:
    rng = np.random.default_rng(0)
    arrays = {
        "up": ArrayInfo("up/kernel", (24, 48), np.float32, "parameter", (None, "tensor")),
        "down": ArrayInfo("down/kernel", (48, 24), np.float32, "parameter", ("tensor", None)),
    }
    strategy.check(list(arrays.values()))
    shardings = {name: strategy.sharding(array) for name, array in arrays.items()}
    expected = {n: rng.normal(0, 0.2, a.shape).astype(np.float32) for n, a in arrays.items()}
    state = {name: _place(expected[name], shardings[name]) for name in arrays}
    x = rng.normal(size=(strategy.shards * 2, 24)).astype(np.float32)
    batch = _place(x.reshape(strategy.shards, 2, 24), strategy.batch_sharding)
    rate = _place(np.array(0.01, np.float32), strategy.replicated)

    def step(state: PyTree, batch: jax.Array, rate: jax.Array) -> PyTree:
        rows = batch.reshape(-1, 24)

        def loss(state: PyTree) -> jax.Array:
            # Each row meets the whole batch, so the gradient has to flow back through gather.
            y = rows @ state["up"] @ state["down"]
            return (y * strategy.gather(y).mean(0)).sum()

        grads = strategy.sum(jax.grad(loss)(state))
        result = strategy.sum(rows.sum(0)), strategy.gather(rows)
        return jax.tree.map(lambda p, g: p - rate * g, state, grads), result

    compiled = strategy.compile(step, shardings, donate=True)
    _require(hasattr(compiled, "lower"), "What compile returns must have `lower`.")
    for _ in range(2):
        before = state
        with jax.default_matmul_precision("highest"):
            state, (total, gathered) = compiled(state, batch, rate)
        _close(total, x.sum(0), "sum must add up the rows of every device.")
        _close(gathered, x, "gather must return every device's rows, in order.")
        _require(all(a.is_deleted() for a in before.values()), "compile must donate the state.")
        up, down = expected["up"], expected["down"]
        shared = np.outer(x.sum(0), 2 * (x @ up @ down).mean(0))  # The gradient of up @ down.
        expected = {"up": up - 0.01 * shared @ down.T, "down": down - 0.01 * up.T @ shared}
        for name, array in state.items():
            is_kept = array.sharding.is_equivalent_to(shardings[name], array.ndim)
            _require(is_kept, "compile must return the state in the layout that it came in.")
            for shard in array.addressable_shards:
                fault = f"The update on {shard.device} is wrong: check sum, and gather's gradient."
                _close(shard.data, expected[name][shard.index], fault)

    def read(state: PyTree, batch: jax.Array, extra: None) -> tuple[None, jax.Array]:
        return None, jnp.sum(state["up"])

    _, total = strategy.compile(read, shardings, donate=False)(state, batch, None)
    _require(not state["up"].is_deleted(), "compile must keep the state when donate is false.")
    _close(total, expected["up"].sum(), "compile must give each device's code the whole state.")


def _place(array: np.ndarray, sharding: jax.sharding.Sharding) -> jax.Array:
    return jnp.copy(jax.make_array_from_callback(array.shape, sharding, lambda i: array[i]))
