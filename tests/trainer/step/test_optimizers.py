import warnings

import jax
import numpy as np
import optax
import pytest
from decoders import tiny_llama, tuner
from flax import nnx
from support import (
    Weight,
    assert_close,
    configure,
    fit,
    logged,
    make,
    plain_mlp,
    product,
    regression,
    trained,
    w,
    zero_weight,
)

import meshfit
from meshfit import layers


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


def test_each_expert_of_each_layer_has_its_own_trust_ratio_and_no_vector_is_decayed():
    class Block(nnx.Module):
        def __init__(self, rngs):
            self.experts, self.gain = layers.Experts(16, 4, 2, 1, rngs=rngs), nnx.Param(np.ones(16))

    def loss(model, batch, ctx):
        return sum((x**3).sum() for x in jax.tree.leaves(model))

    config = configure("fsdp", 4, strategy__experts=2)
    config.optimizer.update(name="lars", weight_decay=0.5, options={"trust_coefficient": 0.1})
    nested = lambda rngs: layers.Stack(lambda r: nnx.Sequential(Block(r)), 3, rngs=rngs)  # noqa: E731
    trainer = make(config, nested, regression(), loss)
    before = jax.device_get(trainer.state.params["layers"][0])
    trainer.fit()
    after, up = trainer.state.params["layers"][0], before["experts"]["up"]
    norms = [np.linalg.norm(x, axis=(2, 3), keepdims=True) for x in (up, up**2)]
    assert_close(after["experts"]["up"], up - 0.1 * norms[0] * up**2 / norms[1] - 0.5 * up)
    assert_close(after["gain"], 0.9)


def test_muon_leaves_a_decoders_token_tables_and_norms_to_adam(tmp_path):
    trainer = tuner(tiny_llama(tmp_path), optimizer__name="muon", optimizer__options={})
    states = trainer.state.opt_state[1].inner_states
    by_adam = list(meshfit.trees.named(states["adam"].inner_state[0].mu))
    assert {"embed_tokens/embedding", "lm_head/kernel"} < set(by_adam)
    assert [name for name in by_adam if name.endswith("kernel")] == ["lm_head/kernel"]
    assert len(jax.tree.leaves(states["muon"].inner_state[0].mu)) == 7


def test_a_key_that_nothing_reads_is_named():
    def optimizer():
        return optax.sgd(config.optimizer.learning_rate)

    config = meshfit.default_config()
    config.update(steps=1, optimizer={"learning_rate": 0.5, "clip_norm": 1.0, "warmup_steps": 9})
    with pytest.warns(
        match="^optimizer.clip_norm, optimizer.warmup_steps: set, but read by nothing"
    ):
        fit(config, zero_weight, {"x": np.ones(32)}, product, make_optimizer=optimizer)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*read by nothing")
        fit(config, zero_weight, {"x": np.ones(32)}, product)


@pytest.mark.parametrize("name", ["rprop", "sm3"])
def test_an_optimizer_that_takes_no_schedule_gets_the_rate(name):
    changes = {"optimizer__name": name, "optimizer__options": {}, "steps": 3}
    expected = plain_mlp(3, optimizer=getattr(optax, name)(0.1))
    assert_close(trained(devices=1, **changes).state.params, expected)


def test_a_wrapped_schedule_and_start_count_the_runs_steps():
    config = configure("jit", 1, steps=8)
    config.optimizer.update(schedule="linear", groups=(("w", {"start": 2}),))

    class Accumulating(meshfit.Trainer):
        make_model, loss = staticmethod(zero_weight), staticmethod(product)

        def make_data(self):
            return {"train": {"x": np.ones(32)}}

        def make_optimizer(self):
            return optax.MultiSteps(super().make_optimizer(), 2)

    (trainer := Accumulating(config)).fit()
    assert w(trainer) == pytest.approx(-sum(1 - done / 8 for done in (3, 5, 7)))


def test_muon_takes_attentions_kernels_and_adam_its_biases_at_a_scheduled_rate():
    def model(rngs):
        return nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs)

    def loss(model, batch, ctx):
        return (model(batch["x"]) - 1) ** 2

    x = np.random.default_rng(0).normal(size=(32, 3, 4)).astype("f")
    config = configure("jit", 1, steps=2)
    config.optimizer.update(name="muon", warmup_steps=4, options={"adam_learning_rate": 0.4})
    before = nnx.to_pure_dict(nnx.state(plain := model(nnx.Rngs(0)), nnx.Param))["value"]
    grads = nnx.to_pure_dict(nnx.grad(lambda m: loss(m, {"x": x}, None).mean())(plain))["value"]
    after = fit(config, model, {"x": x}, loss).state.params["value"]
    # The first step's rate is 0, so the second has the same gradient.
    for name, shape, optimizer in [
        ("kernel", (4, 4), optax.contrib.muon(1 / 4)),
        ("bias", (4,), optax.contrib.muon(0.4 / 4)),
    ]:
        weights, grad = before[name].reshape(shape), grads[name].reshape(shape)
        state = optimizer.update(grad, optimizer.init(weights), weights)[1]
        assert_close(
            after[name].reshape(shape), weights + optimizer.update(grad, state, weights)[0]
        )


@pytest.mark.parametrize("strategy, devices", [("jit", 1), ("pmap", 4)])
def test_float16_weights_get_a_small_gradient_however_the_batch_is_split(strategy, devices):
    def model(rngs):
        return Weight(np.float16(0))

    def loss(model, batch, ctx):
        return model.w[...].astype("float32") * batch["x"]

    config = configure(strategy, devices, steps=1, microbatches=8, log_every=1)
    (line,) = fit(config, model, {"x": np.full(32, 2e-7, "f")}, loss).history
    assert line["grad_norm"] == pytest.approx(2e-7, 1e-5, 0)
