"""Every optimizer that the config can name, against plain Optax on layers that are written out."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import assert_close, configure, fit

from meshfit import layers
from meshfit.step.aliases import aliases

pytestmark = pytest.mark.libraries
RATE, STEPS, START = 0.05, 4, 2
X = np.random.default_rng(0).normal(size=(8, 4)).astype("f")
# They take no schedule, or need each example's gradient. The noisy ones draw for each array.
LEFT_OUT = ("dpsgd", "optimistic_adam", "polyak_sgd", "rprop", "sm3", "noisy_sgd", "sophia")
OPTIONS = {
    "adafactor": {"min_dim_size_to_factor": 2},
    "galore": {"rank": 2},
    "rmsprop": {"bias_correction": True},
}
# They estimate one step size from all parameters, so groups are refused.
POOLING = (
    *("dadapt_adamw", "dog", "dowg", "lbfgs", "momo", "momo_adam", "prodigy"),
    *("schedule_free_adamw", "schedule_free_sgd"),
)
LAYOUTS = [("fsdp", 2, 1), ("jit", 2, 2), ("pmap", 2, 1), ("fsdp", 4, 2)]
NAMES = [name for name in aliases() if name not in LEFT_OUT]


def pytest_generate_tests(metafunc):
    every = metafunc.config.getoption("every_arrangement")
    cases = [(n, x) for i, n in enumerate(NAMES) for x in (LAYOUTS if every else [LAYOUTS[i % 4]])]
    metafunc.parametrize("name, layout", cases, ids=[f"{n}-{x[0]}-{x[2]}" for n, x in cases])


class Block(nnx.Module):
    def __init__(self, rngs):
        self.kernel, self.gain = (nnx.Param(rngs.normal(shape) / 2) for shape in ((4, 4), (4,)))

    def __call__(self, x):
        return jnp.tanh(x @ self.kernel[...]) + self.gain[...]


def plain_loss(blocks):
    x = X
    for block in blocks:
        x = jnp.tanh(x @ block["kernel"]) + block["gain"]
    return ((x - 1) ** 2).mean()


def plain(name, blocks, start):
    """The gains have an optimizer of their own from `start` on, if that is not 0."""
    alias, options = aliases()[name], dict(OPTIONS.get(name, {}))
    options |= (
        {"weight_decay": 0.0} if "weight_decay" in inspect.signature(alias).parameters else {}
    )
    optimizer = optax.with_extra_args_support(alias(lambda _: RATE, **options))
    parts = {("kernel",): 0, ("gain",): start} if start else {("kernel", "gain"): 0}

    def only(keys, blocks):
        return [{key: block[key] for key in keys} for block in blocks]

    @jax.jit
    def step(blocks, states, now):
        value, grads = jax.value_and_grad(plain_loss)(blocks)
        extra = {"value": value} | (
            {"grad": grads, "value_fn": plain_loss} if name == "lbfgs" else {}
        )
        for keys, first in parts.items():
            old = only(keys, blocks), states[keys]
            updates, state = optimizer.update(only(keys, grads), old[1], old[0], **extra)
            new = optax.apply_updates(old[0], updates), state
            own, states[keys] = jax.tree.map(
                lambda a, b, f=first: jnp.where(now >= f, a, b), new, old
            )
            blocks = [block | moved for block, moved in zip(blocks, own, strict=True)]
        return blocks, states

    states = jax.jit(lambda: {keys: optimizer.init(only(keys, blocks)) for keys in parts})()
    states = jax.tree.map(lambda x: np.asarray(x), states)
    for now in range(STEPS):
        blocks, states = step(blocks, states, now)
    return jax.tree.map(lambda *each: np.stack(each), *blocks)


def test_a_stack_with_a_late_group_trains_as_its_layers_would(name, layout):
    def model(rngs):
        return layers.Stack(Block, 2, rngs=rngs)

    start = 0 if name in POOLING else START
    config = configure(*layout[:2], steps=STEPS, batch_size=8, steps_per_call=1)
    config.strategy.stages = layout[2]
    config.optimizer.update(name=name, learning_rate=RATE, options=OPTIONS.get(name, {}))
    config.optimizer.groups = (("gain", {"start": start}),) if start else ()
    trainer = fit(config, model, X, lambda model, x, ctx: (model(x) - 1) ** 2)
    first = jax.device_get(nnx.to_pure_dict(nnx.state(model(nnx.Rngs(0)), nnx.Param)))
    blocks = [{key: array[i] for key, array in first.items()} for i in range(2)]
    assert_close(jax.device_get(trainer.state.params), plain(name, blocks, start))
