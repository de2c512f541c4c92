"""16-bit weights under the config's optimizer, and `precision="float16"`."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import (
    MLP,
    Weight,
    assert_close,
    assert_same,
    configure,
    fit,
    make,
    mlp,
    plain_mlp,
    regression,
    squared_error,
    w,
)

import meshfit
from meshfit import Phase
from meshfit.cluster.hardware import lacks_bfloat16
from meshfit.step import half_precision

ZEROS = np.zeros(32, "f")


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_weight_and_its_remainder_hold_a_float32(dtype):
    rng = np.random.default_rng(0)
    exact = np.float32(rng.normal(size=10_000) * 10 ** rng.uniform(-9, 4, 10_000))
    exact[:4] = 0, 1, 1 - 2**-12, -(2**-14)
    weights, remainders = jax.jit(half_precision.narrowed, static_argnums=1)(exact, dtype)
    assert_same(np.asarray(weights), exact.astype(dtype))
    back = jax.jit(half_precision.widened)(weights, remainders)
    np.testing.assert_allclose(back, exact, rtol=2**-22, atol=2**-40)


@pytest.mark.parametrize(
    ("dtype", "strategy", "changes"),
    [("bfloat16", "pmap", {}), ("float16", "zero1", {"offload": "optimizer", "microbatches": 2})],
)
def test_small_updates_add_up_and_resume_bitwise(dtype, strategy, changes, tmp_path):
    start = np.linspace(0.5, 2, 8).astype(jnp.dtype(dtype))

    def train(steps, workdir):
        config = configure(strategy, 2, steps=steps, workdir=workdir, **changes)
        config.optimizer.update(name="adam", learning_rate=2**-16)
        return fit(config, lambda _: Weight(start), ZEROS, lambda m, x, c: x + m.w[...].sum())

    train(150, tmp_path)
    resumed, unbroken = train(512, tmp_path), train(512, None)
    assert_same(jax.device_get(resumed.state), jax.device_get(unbroken.state))
    assert_same(w(resumed), (start.astype("f") - 2**-7).astype(start.dtype))
    assert resumed.state.opt_state[1][0].nu["w"].dtype == "float32"


def test_two_phases_add_to_one_remainder():
    def loss(model, batch, ctx):
        return batch + model.w[...].astype("float32")

    phases = {"a": Phase(loss, "w"), "b": Phase(loss, "w", every=2)}
    config = configure("jit", 1, steps=64, optimizer__learning_rate=2**-12)
    trainer = make(
        config, lambda _: Weight(jnp.bfloat16(2)), ZEROS, None, make_phases=lambda: phases
    )
    del type(trainer).loss
    trainer.fit()
    assert w(trainer) == 2 - 96 * 2**-12


def test_float16_is_near_float32_and_verifies(strategy):
    trainer = mlp(strategy, 2, precision="float16", microbatches=2, optimizer__clip_norm=0.5)
    trainer.fit()
    reference = optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.1, momentum=0.9))
    assert_close(trainer.state.params, plain_mlp(6, optimizer=reference), 3e-4)
    assert trainer.history[0]["loss_scale"] == 2**15


def one_layer(rngs):
    return nnx.Linear(1, 1, use_bias=False, kernel_init=nnx.initializers.zeros, rngs=rngs)


def scaled(gradient, **changes):
    config = configure("jit", 1, precision="float16", batch_size=1, **changes)
    return make(config, one_layer, np.ones((1, 1)), lambda model, x, ctx: gradient * model(x))


def test_the_loss_scale_saves_a_gradient_that_float16_would_lose():
    (trainer := scaled(2.0**-30)).fit()
    assert trainer.state.params["kernel"] == -(2.0**-30)


def test_an_overflow_halves_the_scale_and_skips_the_step_and_is_no_fault(form, tmp_path, recwarn):
    schedule = {"optimizer__learning_rate": 2**-8, "optimizer__warmup_steps": 4}
    for steps in (2, 6):  # 8 × 2**12 is the first that fits.
        (trainer := scaled(8, steps=steps, workdir=tmp_path, log_every=1, **schedule)).fit()
    assert (trainer.state.loss_scale, trainer.state.skipped) == (2**12, 0)
    assert trainer.state.params["kernel"] == -8 * 2**-8 * (0 + 1 + 2) / 4
    assert trainer.history[-1]["learning_rate"] == 2**-8 * 2 / 4
    assert not [x for x in recwarn if "NaN" in str(x.message)]


def test_the_scale_doubles_again_and_verify_lowers_it_too():
    (trainer := scaled(2.0**-20, steps=2000, log_every=2000)).fit()
    assert trainer.state.loss_scale == 2**16
    config = configure("jit", 2, precision="float16", batch_size=4)
    assert meshfit.verify(make(config, one_layer, np.ones((4, 1)), lambda m, x, c: 99 * m(x)))


def test_an_overflow_in_one_phase_skips_them_all():
    def loud(model, batch, ctx):
        return 2**8 * squared_error(model, batch, ctx)

    phases = {"a": Phase(loud, "up"), "b": Phase(squared_error, "down")}
    config = configure("pmap", 2, precision="float16")
    trainer = make(config, MLP, regression(), None, make_phases=lambda: phases)
    del type(trainer).loss
    before = jax.device_get(trainer.state.params)
    trainer.fit()
    assert (trainer.step, trainer.state.loss_scale) == (1, 2**14)
    assert_same(jax.device_get(trainer.state.params), before)


def test_the_log_names_the_step_that_overflowed():
    config = configure("jit", 1, precision="float16", batch_size=1, steps=6, log_every=3)
    x = np.float32([0.1, 0.1, 0.1, 0.1, 100, 0.1])[:, None]
    history = fit(config, one_layer, x, lambda model, x, ctx: model(x) * x).history
    assert [line.get("overflow_step") for line in history] == [None, 5]


@pytest.mark.parametrize(
    ("where", "step"), [(jnp.log, 1), (jnp.sqrt, 16)], ids=["loss", "gradient"]
)
def test_what_no_scale_can_mend_is_still_a_fault(where, step):
    config = configure("jit", 1, precision="float16", batch_size=1, steps=20)
    with pytest.raises(meshfit.RunError, match=f"Step {step}: .*{where.__name__} gave an infinity"):
        fit(config, one_layer, np.ones((1, 1)), lambda model, x, ctx: where(model(x)))


def test_cards_before_ampere_lack_bfloat16(monkeypatch, capsys):
    cards = [SimpleNamespace(compute_capability=x) for x in ("7.0", "7.5", "8.0", "10.0", "gfx942")]
    assert list(map(lacks_bfloat16, [*cards, jax.devices()[0]])) == [True] * 2 + [False] * 4
    monkeypatch.setattr("meshfit.reporting.summary.lacks_bfloat16", lambda _: True)
    mlp("jit", 1, steps=1, precision="bfloat16").fit()
    assert "precision='float16' would use them" in capsys.readouterr().out
