"""The warnings of arrays that will not learn."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from support import MLP, configure, hazards, make, regression, squared_error

import meshfit
from meshfit import layers
from meshfit.analysis.reach import inputs_reached

stop = jax.lax.stop_gradient


def named(model, loss=squared_error, methods=None, **changes):
    """The paths in each warning, by its first words."""
    trainer = make(configure(devices=1, **changes), model, regression(), loss, **(methods or {}))
    pattern = r"The (loss has no gradient for|model holds) (.*?)(?:, which| as a plain)"
    found = (re.match(pattern, text).groups() for text in hazards(trainer))
    return {kind.split()[0]: paths.split(", ") for kind, paths in found}


@jax.custom_vjp
def straight_through(x):
    return jnp.round(x)


straight_through.defvjp(lambda x: (jnp.round(x), None), lambda _, cotangent: (cotangent,))


def through_a_ref(a, b, c):
    ref = jax.new_ref(a)
    ref[...] += b
    return ref[...]


def hand_on(carry, x):
    return (carry[0] + carry[1] * x, carry[1] + carry[2], carry[2]), None


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b, c: a * stop(b),
        lambda a, b, c: jnp.where(a > 0, b, jnp.floor(c)),
        lambda a, b, c: a[jnp.argmax(b)] * c.astype(int) * jnp.sign(c),
        lambda a, b, c: straight_through(a) * b + jnp.round(c),
        lambda a, b, c: jax.jit(lambda *x: (x[0], x[1] * x[2]))(a, b, c)[1],
        lambda a, b, c: jax.checkpoint(lambda x, y: x * stop(y))(a, b),
        lambda a, b, c: jax.lax.cond(c[0] > 0, lambda x, y: x * stop(y), lambda x, y: -x, a, b),
        lambda a, b, c: jax.lax.scan(hand_on, (a, a, b), c)[0][0],
        lambda a, b, c: jax.lax.scan(hand_on, (a, b, b), c)[0][1],
        lambda a, b, c: jax.lax.scan(lambda x, y: (x * b, x), a, c)[1],
        lambda a, b, c: jax.lax.optimization_barrier((a, b))[0],
        lambda a, b, c: jax.grad(lambda x: jnp.sin(x * a).sum() + c.sum())(b),
        through_a_ref,
    ],
)
def test_it_reaches_what_jax_gives_a_gradient(function):
    def loss(*given):
        return function(*given).sum()

    given = np.float32([[1.5, 2.5], [0.7, 1.2], [3.1, 1.3]])
    grads = jax.jit(jax.grad(loss, (0, 1, 2)))(*given)
    expected = {i for i, grad in enumerate(grads) if np.any(grad)}
    assert inputs_reached(jax.make_jaxpr(loss)(*given), [0]) == expected


class Block(nnx.Module):
    def __init__(self, rngs):
        self.used, self.forgotten = (nnx.Linear(16, 16, use_bias=False, rngs=rngs) for _ in "ab")

    def __call__(self, x):
        return self.used(x)


class Deep(nnx.Module):
    def __init__(self, rngs):
        self.layers, self.head = layers.Stack(Block, 2, rngs=rngs), nnx.Linear(16, 8, rngs=rngs)

    def __call__(self, x):
        return self.head(self.layers(x))


def test_a_forgotten_layer_is_named_at_the_start_until_it_is_frozen():
    config = configure(devices=1, remat=Block)
    with pytest.warns(UserWarning, match="no gradient for layers/forgotten/kernel, .*freeze"):
        make(config, Deep, regression(), squared_error).fit()
    assert named(Deep, freeze="*/forgotten") == {}


def cut_off(model, batch, ctx):
    hidden = model.up(batch["x"])
    return {"loss": model.down(stop(hidden)) ** 2, "size": hidden**2}


def test_a_metric_does_not_count_and_an_adapter_is_named():
    assert named(MLP, cut_off) == {"loss": ["up/bias", "up/kernel"]}
    assert named(MLP, cut_off, lora__rank=2) == {"loss": ["up/lora_a", "up/lora_b"]}


def test_a_target_network_that_after_update_moves_is_left_alone():
    def follow(model, ctx):
        model.up.kernel[...] *= 0.9

    assert named(MLP, cut_off, {"after_update": follow}) == {"loss": ["up/bias"]}


def test_a_linen_module_is_named_by_its_path():
    class Module(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(8)(x * (self.param("gate", nn.initializers.ones, (16,)) > 0))

    assert named(lambda r: meshfit.from_linen(Module(), np.ones((1, 16)), rngs=r)) == {
        "loss": ["gate"]
    }


def test_only_a_phase_that_trains_a_parameter_counts():
    def warned(**phases):
        members = {
            "make_model": lambda _, rngs: MLP(rngs),
            "make_data": lambda _: {"train": regression()},
            "make_phases": lambda _: {name: meshfit.Phase(*x) for name, x in phases.items()},
        }
        return hazards(type("Phased", (meshfit.Trainer,), members)(configure(devices=1)))

    assert warned(a=(cut_off, "down")) == warned(a=(cut_off, "*"), b=(squared_error, "up")) == []
    (warning,) = warned(a=(cut_off, "up"), b=(squared_error, "down"))
    assert "no gradient for up/bias, up/kernel, which" in warning


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Foreign:
    """A layer as Equinox has it: a pytree, whose leaves are bare arrays and Python numbers."""

    weight: jax.Array
    slope: float

    def __call__(self, x):
        return self.slope * x @ self.weight


class Mixed(nnx.Module):
    def __init__(self, rngs):
        self.body = nnx.Dict(first=Foreign(rngs.normal((16, 16)), 0.5), shift=jnp.zeros(16))
        self.head = nnx.Linear(16, 8, rngs=rngs)
        self.order, self.mask, self.seen = jnp.arange(16), jnp.ones(16), jnp.zeros(())
        self.table = nnx.Variable(jnp.ones(16))

    def __call__(self, x):
        x = self.body.first(x) + self.body.shift + self.seen
        self.seen += 1
        return self.head(jnp.where(self.mask > 0, x[:, self.order], 0) * self.table[...])


def test_bare_arrays_are_named_if_they_would_learn_as_parameters():
    assert named(Mixed) == {"model": ["body/first/weight", "body/shift"]}
    assert named(Mixed, freeze=("*", "!head")) == named(Mixed, lora__rank=2) == {}
