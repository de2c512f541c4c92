"""`from_linen` does what `init` and `apply` do, also under transforms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from support import configure, make

import meshfit

ONES = np.ones((8, 256), "f")


def in_both_modes(module, loss, **changes):
    """The metric "it" in training and in evaluation."""
    lines = []

    class Keep(meshfit.Callback):
        def on_end(self, run):
            lines.append(run.metrics["train"]["it"])

    trainer = make(
        configure(devices=1, batch_size=8, steps=2, optimizer__learning_rate=0, **changes),
        lambda rngs: meshfit.from_linen(module, ONES, rngs=rngs),
        ONES,
        lambda model, x, ctx: {"loss": 0 * x, "it": loss(model, x, ctx)},
    )
    trainer.fit([Keep()])
    return pytest.approx((*lines, trainer.evaluate("train")["it"]), abs=0.06)


def dropped(model, x, ctx):
    return model(x) == 0


class Dropping(nn.Module):
    deterministic: bool | None = None

    @nn.compact
    def __call__(self, x):
        scale = self.param("scale", nn.initializers.ones, ())
        return nn.Dropout(0.5, deterministic=self.deterministic)(scale * x)


@pytest.mark.parametrize(
    "twice",
    [
        lambda m, x: jax.lax.scan(lambda c, _: (c, m(x)), 0, length=2)[1][0],
        lambda m, x: jax.vmap(m)(x),
        lambda m, x: (again := jax.checkpoint(lambda x: m(x)))(x) + again(x),
    ],
    ids=["scan", "vmap", "twice"],
)
def test_draws_that_would_repeat_are_refused(twice):
    with pytest.raises(meshfit.UsageError, match="same ones each time.*rngs=key"):
        in_both_modes(Dropping(), lambda m, x, ctx: twice(m, x))


def test_calls_inside_a_transform_draw_independently():
    def with_keys(model, x, ctx):
        a, b = jax.lax.map(lambda key: model(x, rngs=key), jax.random.split(ctx.rngs()))
        return a == b

    def checkpointed(model, x, ctx):
        outside = [model(x), model(x)]
        inside = jax.checkpoint(lambda x: [model(x), model(x)])(x)
        return jnp.stack([inside[1] == other for other in (inside[0], *outside)], 1)

    assert in_both_modes(Dropping(), with_keys) == (0.5, 1)
    assert in_both_modes(Dropping(), checkpointed) == (0.5, 1)


@pytest.mark.parametrize("lift", [nn.jit, nn.remat])
def test_the_mode_passes_through_a_lifted_transform(lift):
    lifted = lift(Dropping)

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return lifted()(x)

    assert in_both_modes(Net(), dropped) == (0.5, 0)


def test_a_field_that_keeps_dropout_off_gets_a_warning():
    with pytest.warns(UserWarning, match="deterministic=False"):
        assert in_both_modes(Dropping(deterministic=True), dropped) == (0, 0)
    assert in_both_modes(Dropping(deterministic=False), dropped) == (0.5, 0)


class Noise(nn.Module):
    @nn.compact
    def __call__(self, carry, _):
        self.param("unused", nn.initializers.ones, ())
        return carry, jax.random.bernoulli(self.make_rng("noise"), 0.5, carry.shape)


def test_a_stream_of_any_name_is_split_by_a_scan():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            split = {"params": False, "noise": True}
            a, b = nn.scan(Noise, variable_broadcast="params", split_rngs=split, length=2)()(
                x, None
            )[1]
            return a == b

    assert in_both_modes(Net(), lambda m, x, ctx: m(x)) == (0.5, 0.5)


def test_remat_does_not_change_what_such_a_stream_draws():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return Noise()(x, None)[1][:, :8] @ 2.0 ** jnp.arange(8)

    plain, remat = (in_both_modes(Net(), lambda m, x, c: m(x), remat=r) for r in ((), "Noise"))
    assert plain == remat.expected


def test_what_is_sown_is_not_fed_back_but_state_in_its_collection_is():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            pair = self.variable("extras", "pair", lambda: (jnp.zeros(()), jnp.ones(())))
            if self.is_mutable_collection("extras") and not self.is_initializing():
                pair.value = (pair.value[0] + 10, pair.value[1])
            self.sow("extras", "aux", jnp.float32(1), reduce_fn=jnp.add, init_fn=lambda: 0.0)
            return nn.Dense(1)(self.perturb("x", x[:4]))

    def read(model, x, ctx):
        extras = model(x[:2], mutable=True)[1]["extras"]
        return extras["aux"] + extras["pair"][0]

    assert in_both_modes(Net(), read) == (1 + (10 + 20) / 2, 1 + 30)


def test_a_mode_that_is_a_field_is_switched_for_evaluation():
    class Net(nn.Module):
        train: bool = True

        @nn.compact
        def __call__(self, x):
            return nn.Dense(1)(x) * 0 + self.train

    assert in_both_modes(Net(), lambda m, x, ctx: m(x)) == (1, 0)


def test_what_a_module_writes_in_evaluation_is_not_kept():
    class Counter(nn.Module):
        @nn.compact
        def __call__(self, x):
            calls = self.variable("state", "calls", lambda: -1.0)
            calls.value += 1
            return nn.Dense(1)(x) * 0 + calls.value

    assert in_both_modes(Counter(), lambda m, x, ctx: (m(x), m(x))[1]) == ((2 + 4) / 2, 5)


def test_a_private_function_under_a_scan_draws_anew_at_each_turn():
    def _body(module, carry, _):
        return carry, jax.random.bernoulli(module.make_rng("noise"), 0.5, carry.shape)

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            self.param("unused", nn.initializers.ones, ())
            split = {"params": False, "noise": True}
            a, b = nn.scan(_body, variable_broadcast="params", split_rngs=split, length=2)(
                self, x, None
            )[1]
            return a == b

    assert in_both_modes(Net(), lambda m, x, ctx: m(x)) == (0.5, 0.5)
