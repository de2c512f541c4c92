"""Numbers that are not ordinary float32."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import Weight, assert_close, configure, fit, logged, make, w

import meshfit

ZEROS = np.zeros(32, "f")


@pytest.mark.parametrize(
    "name, changes", [("pmap", {"ema_decay": 0.5}), ("fsdp", {"microbatches": 2})]
)
def test_a_complex_weight_descends_and_resumes(name, changes, tmp_path):
    def loss(model, batch, ctx):
        return batch + jnp.abs(model.w[...] - (1 + 1j)) ** 2

    for steps in (2, 5):
        config = configure(name, 2, steps=steps, workdir=tmp_path, **changes)
        config.optimizer.update(learning_rate=0.25, clip_norm=100.0)
        trainer = fit(config, lambda _: Weight(0j), ZEROS, loss)
    assert_close(w(trainer), (1 + 1j) * (1 - 0.5**5))


def test_bfloat16_leaves_a_complex_layer_alone_and_a_complex_loss_is_refused():
    def model(rngs):
        return nnx.Linear(
            1, 1, kernel_init=lambda *_: jnp.full((1, 1), 3j), rngs=rngs, param_dtype="complex64"
        )

    config, x = configure(devices=1, precision="bfloat16"), np.ones((32, 1))
    assert make(config, model, x, lambda m, b, c: jnp.abs(m(b))).evaluate("train")["loss"] == 3
    with pytest.raises(meshfit.UsageError, match="is complex"):
        make(config, model, x, lambda m, b, c: m(b)).evaluate("train")


@pytest.mark.parametrize("dtype, size", [("float16", 500), ("float32", 1e30), ("bfloat16", 1e30)])
def test_a_large_gradient_is_finite_and_is_clipped(form, dtype, size, tmp_path):
    def loss(model, batch, ctx):
        return (batch + size) * model.w[...].astype("float32").sum()

    config = configure(devices=1, optimizer__clip_norm=1.0, workdir=tmp_path)
    assert_close(w(fit(config, lambda _: Weight(jnp.zeros(4, dtype)), ZEROS, loss)), -0.5, 0.01)
    assert logged(tmp_path)[0]["grad_norm"] == pytest.approx(2 * size, 0.01)


def test_a_sum_of_microbatches_that_its_weight_cannot_hold_is_caught():
    def loss(model, batch, ctx):
        return batch + 1e5 * model.w[...].astype("float32")

    with pytest.raises(meshfit.RunError, match="the gradient of w"):
        config, own = configure(devices=1, microbatches=2), lambda: optax.sgd(1.0)
        fit(config, lambda _: Weight(np.float16(0)), ZEROS, loss, make_optimizer=own)


def test_float64_stays_float64(tmp_path, request):
    jax.config.update("jax_enable_x64", True)
    request.addfinalizer(lambda: jax.config.update("jax_enable_x64", False))
    x = 1 + np.arange(12) * 1e-10
    options = {"batch_size": 12, "microbatches": 2, "ema_decay": 0.5, "workdir": tmp_path}
    for steps in (1, 2):
        config = configure("pmap", 2, steps=steps, **options)
        trainer = fit(config, lambda _: Weight(1.0), x, lambda m, b, c: meshfit.Mean(m.w * b, b))
    mean = (x * x).sum() / x.sum()
    assert_close([logged(tmp_path)[0]["loss"], w(trainer)], [mean, 1 - 2 * mean], 1e-13)
    assert_close(trainer.model.w[...], 1 - 1.25 * mean, 1e-13)


class Level(Weight):
    def __init__(self, start):
        super().__init__()
        self.level = nnx.Variable(start)


def halve(model, batch, ctx):
    model.level.set_value(0.5 * model.level.get_value().astype("float32") + 0.5)
    return model.w * batch


def test_a_variable_that_would_be_cut_off_is_refused():
    with pytest.raises(meshfit.UsageError, match="level was made as int32 and then set to float32"):
        fit(configure(devices=1), lambda _: Level(0), ZEROS, halve)
    with pytest.raises(meshfit.UsageError, match="level was made as bfloat16.*cast the value"):
        fit(configure(devices=1), lambda _: Level(jnp.bfloat16(0)), ZEROS, halve)


def test_an_optimizers_state_may_widen_even_in_a_run_that_stored_it_narrow(tmp_path):
    def counting(step):
        def update(grads, count, params):
            return jax.tree.map(lambda _: count + step, grads), count + step

        return lambda: optax.GradientTransformation(lambda _: jnp.int16(0), update)

    for steps, step in [(1, 1), (3, 0.25)]:
        config = configure(devices=1, steps=steps, workdir=tmp_path)
        trainer = fit(
            config,
            lambda _: Weight(),
            ZEROS,
            lambda m, b, c: m.w * b,
            make_optimizer=counting(step),
        )
    assert w(trainer) == 1 + 1.25 + 1.5
