"""Faults are planted at random, among harmless NaNs and infinities, and each has to be found."""

import inspect
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from support import configure, make

import meshfit

ROWS, LENGTH, WIDTH, LAYERS = 12, 3, 12, 4  # As wide as the batch, so sizes alone tell nothing.


def log_of_a_negative(x, hot):
    return x + 0.1 * jnp.log(1 + x * x - 1e4 * hot)


def overflow(x, hot):
    return x + 0.1 * jnp.exp(jnp.tanh(x) + 200 * hot)


def zero_over_zero(x, hot):
    return x * (1 - hot) / (1 + x * x) / (1 - hot)


def root_at_zero(x, hot):
    return x + 0.1 * jnp.sqrt((1 + x * x) * (1 - hot))


def norm_of_zeros(x, hot):
    return x + 0.1 * jnp.linalg.norm(x * (1 - hot), axis=-1, keepdims=True)


def masked_root(x, hot):
    return x + 0.1 * jnp.where(hot > 0, 0, jnp.sqrt(1 + x * x - 1e4 * hot))


def row_all_masked(x, hot):
    return x + jax.nn.softmax(jnp.where(hot > 0, -jnp.inf, x))


def index_too_high(x, hot):
    return x + 0.1 * jnp.take_along_axis(x, 99 * hot.astype(int).repeat(LENGTH, 1), axis=-1)


FORWARD = [log_of_a_negative, overflow, zero_over_zero, row_all_masked, index_too_high]
BACKWARD = [root_at_zero, norm_of_zeros, masked_root]


def harmless(x):
    scores = jnp.einsum("bld,bmd->blm", x, x) / WIDTH + jnp.log(jnp.tri(LENGTH))
    x = x + 0.1 * jax.nn.softmax(scores) @ x
    return x + 0.01 * jnp.where(x > 0.5, jnp.log(x - 0.25), 0)


class Half(nnx.Module):
    def __init__(self, rngs, kind):
        self.linear, self.kind = nnx.Linear(WIDTH, WIDTH, rngs=rngs), kind
        self.on = nnx.Variable(jnp.zeros(()))

    def __call__(self, x, flags):
        return self.kind(harmless(self.linear(x)), flags[:, None, None] * self.on[...])


class Block(nnx.Module):
    def __init__(self, rngs, kind):
        self.first, self.second = Half(rngs, kind), Half(rngs, kind)
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)

    def __call__(self, x, flags):
        return self.norm(self.second(self.first(x, flags), flags))


class Stacked(nnx.Module):
    def __init__(self, rngs, kind, layer, half):
        self.layers = meshfit.layers.Stack(lambda rngs: Block(rngs, kind), LAYERS, rngs=rngs)
        getattr(self.layers, half).on[...] = jnp.eye(LAYERS)[layer]

    def __call__(self, x, flags):
        return self.layers(x, flags)


class Listed(nnx.Module):
    def __init__(self, rngs, kind, layer, half):
        self.layers = nnx.List([Block(rngs, kind) for _ in range(2)])
        getattr(self.layers[layer], half).on[...] = 1.0

    def __call__(self, x, flags):
        for block in self.layers:
            x = block(x, flags)
        return x


class Scanned(Stacked):
    def __init__(self, rngs, kind, layer, half):
        self.layers = nnx.vmap(lambda rngs: Block(rngs, kind))(rngs.split(LAYERS))
        getattr(self.layers, half).on[...] = jnp.eye(LAYERS)[layer]

    def __call__(self, x, flags):
        run = nnx.scan(lambda x, block: block(x, flags), out_axes=nnx.Carry)
        return run(x, self.layers)


def in_linen(rngs, kind, layer, half):
    class Half(nn.Module):
        @nn.compact
        def __call__(self, x, hot):
            return kind(harmless(nn.Dense(WIDTH)(x)), hot[:, None, None] * (self.name == half))

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, hot):
            return nn.LayerNorm()(Half(name="second")(Half(name="first")(x, hot), hot)), None

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, flags):
            blocks = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True})
            return blocks(name="layers")(x, jnp.eye(LAYERS)[layer][:, None] * flags)[0]

    return meshfit.from_linen(Model(), jnp.ones((2, LENGTH, WIDTH)), jnp.zeros(2), rngs=rngs)


MODELS = [Stacked, in_linen, Listed, Stacked, Scanned]
LAYOUTS = [
    {"strategy": "pmap", "devices": 2, "microbatches": 2},
    {"strategy": "fsdp", "devices": 4, "remat": ("Block",)},
    {"strategy": "jit", "devices": 1, "microbatches": 5},  # The exact path.
    {"strategy": "fsdp", "devices": 4, "microbatches": 3, "strategy__stages": 2},
    {"strategy": "zero1", "devices": 2, "microbatches": 3, "precision": "bfloat16"},
    {"strategy": "pmap", "devices": 4, "microbatches": 3, "remat": ("Half",)},  # A row each.
    {"strategy": "jit", "devices": 8},  # They do not divide the rows.
]


def pytest_generate_tests(metafunc):
    metafunc.parametrize(
        "seed", range(280 if metafunc.config.getoption("every_arrangement") else 5)
    )


@pytest.mark.slow
@pytest.mark.newer_jax
def test_a_planted_fault_is_found(seed):
    draw = random.Random(seed)
    model, layout = MODELS[seed % len(MODELS)], dict(LAYOUTS[seed % len(LAYOUTS)])
    kind = (FORWARD + BACKWARD)[seed * 3 % 8]
    layer, half = draw.randrange(2 if model is Listed else LAYERS), draw.choice(["first", "second"])
    examples = sorted(draw.sample(range(ROWS), draw.randint(1, 3)))
    if model is not Stacked:
        layout.pop("strategy__stages", None)
    x = np.random.default_rng(seed).normal(size=(ROWS, LENGTH, WIDTH)).astype(np.float32)
    data = {"x": x, "flags": np.isin(np.arange(ROWS), examples).astype(np.float32)}

    def loss(model, batch, ctx):
        return jnp.mean((model(batch["x"], batch["flags"]) - batch["x"]) ** 2)

    config = configure(batch_size=ROWS, shuffle=True, seed=seed, **layout)
    found = meshfit.debug(make(config, lambda rngs: model(rngs, kind, layer, half), data, loss))
    assert found.culprit == f"layers/{layer}/{half}", found
    assert found.line == f"{__file__}:{inspect.getsourcelines(kind)[1] + 1}", found
    assert sorted(found.examples) == examples, found
    assert np.isfinite(found.losses[""]) == (kind in BACKWARD)
