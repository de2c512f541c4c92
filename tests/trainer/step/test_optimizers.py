import jax
import numpy as np
import optax
import pytest
from flax import nnx
from support import (
    assert_close,
    configure,
    fit,
    logged,
    plain_mlp,
    product,
    regression,
    trained,
    w,
    zero_weight,
)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [0, 1, 2, 2, 2, 2]),
        ("linear", [0, 1, 2, 1.5, 1, 0.5]),
        ("cosine", [0, 1, 2, 1 + 0.5**0.5, 1, 1 - 0.5**0.5]),
    ],
)
def test_schedules_are_applied_and_logged(schedule, rates, tmp_path):
    config = configure(epochs=6, log_every=1, workdir=tmp_path)
    config.optimizer.update(learning_rate=2.0, schedule=schedule, warmup_steps=2)
    assert w(fit(config, zero_weight, {"x": np.ones(32)}, product)) == pytest.approx(-sum(rates))
    assert [line["learning_rate"] for line in logged(tmp_path)] == pytest.approx(rates)


@pytest.mark.parametrize("name", ["sgd", "adam", "adamw", "nadamw"])
@pytest.mark.parametrize("decay", [0.0, 0.5])
def test_weight_decay_skips_biases_and_norms(name, decay):
    def model(rngs):
        ones = nnx.initializers.ones
        linear = nnx.LinearGeneral(16, (2, 4), kernel_init=ones, bias_init=ones, rngs=rngs)
        return nnx.Sequential(linear, nnx.LayerNorm(4, bias_init=ones, rngs=rngs))

    config = configure(devices=1)
    config.optimizer.update(name=name, learning_rate=0.1, weight_decay=decay)
    layers = fit(config, model, regression(), lambda m, b, ctx: b["x"]).state.params["layers"]
    assert_close(
        layers, {0: {"kernel": 1 - 0.1 * decay, "bias": 1}, 1: {"scale": 1, "bias": 1}}, 1e-7
    )


def test_adamw_is_optaxs():
    options = {
        "name": "adamw",
        "learning_rate": 0.01,
        "weight_decay": 0.3,
        "clip_norm": 0.1,
        "options": {"b2": 0.9},
    }
    matrices = lambda params: jax.tree.map(lambda x: x.ndim > 1, params)  # noqa: E731
    reference = optax.chain(
        optax.clip_by_global_norm(0.1), optax.adamw(0.01, b2=0.9, weight_decay=0.3, mask=matrices)
    )
    assert_close(
        trained(devices=1, optimizer=options).state.params, plain_mlp(6, optimizer=reference)
    )


def test_an_injected_rate_is_logged(tmp_path):
    trained(
        methods={"make_optimizer": lambda: optax.inject_hyperparams(optax.sgd)(0.25)},
        workdir=tmp_path,
    )
    assert logged(tmp_path)[0]["learning_rate"] == 0.25
