"""Exactness. Unless stated, the loss is w·x, w starts at 0, and SGD has rate 1."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    MLP,
    Weight,
    assert_close,
    configure,
    fit,
    logged,
    make,
    mlp,
    plain_loop,
    product,
    regression,
    squared_error,
    w,
    zero_weight,
)

import meshfit
from meshfit import Mean
from meshfit.planning.compiling import lower_step

TOKENS = {
    "x": np.array([[4.0, 9, 11], [0, 0, 0]]),
    "mask": np.array([[1, 0, 0], [1, 1, 1]]),
    "other": np.array([[1, 1, 1], [0, 0, 0]]),
}
SPLITS = pytest.mark.parametrize(("devices", "microbatches"), [(2, 1), (1, 2), (8, 1)])


def masked(model, batch, ctx):
    return Mean(model.w * batch["x"], batch["mask"])


@SPLITS
def test_masked_tokens_are_averaged_over_the_whole_batch(strategy, devices, microbatches):
    config = configure(strategy, devices, batch_size=2, microbatches=microbatches)
    assert w(fit(config, zero_weight, TOKENS, masked)) == pytest.approx(-1)


@SPLITS
def test_each_term_keeps_its_own_normaliser(strategy, devices, microbatches):
    def loss(model, batch, ctx):
        return (
            masked(model, batch, ctx)
            + 0.5 * Mean(model.w * batch["x"], batch["other"])
            + 3 * model.w
        )

    config = configure(strategy, devices, batch_size=2, microbatches=microbatches)
    assert w(fit(config, zero_weight, TOKENS, loss)) == pytest.approx(-8)


def test_means_take_arithmetic_on_either_side_and_class_weights():
    def loss(model, batch, ctx):
        by_row = Mean(model.w * batch["x"], jnp.array([3.0, 1.0]))  # (3 × 8 + 0) / 4 = 6
        return 2 * model.w - np.float32(4) * by_row / 8 + (model.w * batch["x"][:, 0] - by_row)

    assert w(fit(configure(devices=1, batch_size=2), zero_weight, TOKENS, loss)) == -(2 - 3 + 2 - 6)


def test_after_update_runs_once_per_step(strategy):
    class Followed(Weight):
        def __init__(self, rngs):
            super().__init__()
            self.target = nnx.Variable(0.0)

    def follow(model, ctx):
        model.target[...] += 0.1 * (model.w[...] - model.target[...])

    config = configure(strategy, 2, steps=2, batch_size=8, microbatches=4)
    trainer = fit(config, Followed, {"x": np.ones(8)}, product, after_update=follow)
    assert trainer.state.variables["target"] == pytest.approx(-0.1 + 0.1 * (-2 + 0.1))


def contrastive(model, batch, ctx):
    a, b = model(batch["x"]), model(batch["x"][:, ::-1])
    logits = jnp.where(ctx.gather(ctx.mask), a @ ctx.gather(b).T, -jnp.inf)
    return jax.nn.logsumexp(logits, -1) - (a * b).sum(-1)


def on_gathered_rows(model, batch, ctx):
    a, b = ctx.gather((model(batch["x"]), model(batch["x"][:, ::-1])))
    return -jnp.diagonal(jax.nn.log_softmax(a @ b.T))


@pytest.mark.parametrize(
    ("loss", "size"), [(contrastive, 16), (contrastive, 13), (on_gathered_rows, 13)]
)
def test_gather_gives_the_gradient_of_one_device(strategy, loss, size):
    def reference(model, batch):
        logits = model(batch["x"]) @ model(batch["x"][:, ::-1]).T
        return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(size)).mean()

    trainer = fit(configure(strategy, 4, batch_size=size), MLP, regression(), loss)
    expected = plain_loop(MLP(nnx.Rngs(0)), regression(), reference, size, 1, optax.sgd(1.0))
    assert_close(trainer.state.params, expected)


@pytest.mark.parametrize(
    ("mask", "expected"), [([1, 1, 0, 0], -1.5), ([1, 0, 1, 0], -2.0), ([0, 0, 0, 0], 0.0)]
)
def test_a_fully_masked_part_adds_nothing(strategy, mask, expected):
    data = {"x": np.array([1.0, 2, 3, 4]), "mask": np.array(mask)}
    trainer = fit(configure(strategy, 2, batch_size=4, microbatches=2), zero_weight, data, masked)
    assert w(trainer) == expected
    assert trainer.evaluate("train")["loss"] == pytest.approx(-(expected**2))


@pytest.mark.every_strategy
def test_evaluation_and_prediction_count_every_example_once(strategy):
    traces = []

    def loss(model, batch, ctx):
        traces.append((ctx.training, len(batch["x"])))
        return {"loss": product(model, batch, ctx), "scalar": model.w[...]}

    config = configure(strategy, batch_size=16)
    trainer = make(config, lambda rngs: Weight(1.0), {"x": np.arange(21.0)}, loss, outputs=product)
    assert trainer.evaluate("train") == {"examples": 21, "loss": 10.0, "scalar": 1.0}
    assert trainer.evaluate({"x": np.array([7.0])}) == {"examples": 1, "loss": 7.0, "scalar": 1.0}
    assert {rows for _, rows in traces} - {2} == {16, 5, 1} and not any(x for x, _ in traces)
    np.testing.assert_array_equal(trainer.predict("train"), np.arange(21.0))
    assert trainer.step == 0


class Normed(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.BatchNorm(1, momentum=0.9, rngs=rngs)


def normed(model, batch, ctx):
    return model.norm(batch["x"][:, None])


@pytest.mark.every_strategy
def test_a_batch_that_does_not_divide(strategy):
    config, data = configure(strategy, 4, batch_size=19), {"x": np.arange(19.0)}
    assert w(fit(config, zero_weight, data, product)) == pytest.approx(-9)
    statistics = fit(config, Normed, data, normed).state.variables["norm"]
    assert_close(statistics, {"mean": 0.1 * 9, "var": 0.9 + 0.1 * 30})


def test_batch_norm_sees_the_whole_batch(strategy):
    trainer = fit(
        configure(strategy, batch_size=16), Normed, {"x": np.arange(16) // 2 * 1.0}, normed
    )
    assert_close(trainer.state.variables["norm"], {"mean": 0.35, "var": 1.425}, 1e-6)


@pytest.mark.parametrize("source", ["dropout", "ctx.rngs"])
def test_random_draws_differ_between_devices_microbatches_and_steps(strategy, source):
    class Masks(nnx.Module):
        def __init__(self, rngs):
            self.w = nnx.Param(jnp.zeros((16, 64)))
            self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def loss(model, batch, ctx):
        # Each example has its own row of w, whose gradient is then that example's mask.
        rows = model.w[batch["x"]]
        return model.dropout(rows, rngs=ctx.rngs if source == "ctx.rngs" else None)

    config = configure(strategy, 4, steps=2, batch_size=8, microbatches=2)
    masks = w(fit(config, Masks, {"x": np.arange(16)}, loss)) != 0
    assert len(np.unique(masks, axis=0)) == 16
    assert 0.4 < masks.mean() < 0.6


def test_dropout_does_not_depend_on_the_layout():
    results = []
    for strategy, devices in [("jit", 1), ("fsdp", 3), ("zero1", 8)]:
        trainer = mlp(strategy, devices, model=lambda rngs: MLP(rngs, dropout=0.5), microbatches=2)
        trainer.fit()
        results.append(jax.device_get(trainer.state.params))
    assert_close(results[1:], [results[0]] * 2)


@pytest.mark.every_strategy
def test_clipping_uses_the_global_norm(strategy, tmp_path):
    config = configure(strategy, 2, batch_size=2, optimizer__clip_norm=1.0, workdir=tmp_path)
    data = {"x": np.array([[12.0, 0], [0, 16]])}
    trainer = fit(
        config, lambda rngs: Weight([0.0, 0.0]), data, lambda m, b, ctx: b["x"] @ m.w[...]
    )
    assert w(trainer) == pytest.approx([-0.6, -0.8])
    assert logged(tmp_path)[0]["grad_norm"] == pytest.approx(10)


def test_bfloat16_multiplies_narrow_and_sums_wide(strategy, tmp_path):
    class Tied(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(8, 8, embedding_init=nnx.initializers.zeros, rngs=rngs)
            self.linear = nnx.Linear(8, 8, kernel_init=lambda *_: jnp.eye(8), rngs=rngs)

    def loss(model, batch, ctx):
        y = model.linear(model.embed(batch["token"]))
        assert y.dtype == jnp.float32
        return {"loss": y + 0 * model.embed.attend(y), "big": batch["big"]}

    data = {"token": np.zeros((512, 8), int), "big": np.full(512, 1001.0)}
    for microbatches in (512, 1):
        workdir = tmp_path / str(microbatches)
        config = configure(
            strategy,
            2,
            batch_size=512,
            microbatches=microbatches,
            precision="bfloat16",
            workdir=workdir,
        )
        trainer = fit(config, Tied, data, loss)
        # 4,096 tokens each add 1 / (4,096 × 8). Summed in bfloat16, that would stop at 256 of them.
        params = trainer.state.params
        assert_close(
            [params["embed"]["embedding"][0], params["linear"]["bias"]], [-0.125] * 2, 1e-6
        )
        assert logged(workdir)[0]["big"] == 1001
    text = lower_step(trainer._engine.program, trainer._engine.example(), 1).as_text()
    matmuls = re.findall(r"dot_general.*: \((.*)\) ->", text)
    # A CPU has no float32 product of 16-bit operands for the weights' gradients, over all tokens.
    narrow = [x for x in matmuls if x != "tensor<4096x8xf32>, tensor<4096x8xf32>"]
    assert len(narrow) >= 4 and all(operands.count("bf16") == 2 for operands in narrow)


def test_reduce_on_plateau_gets_the_global_loss(strategy):
    def optimizer():
        return optax.chain(optax.sgd(1.0), optax.contrib.reduce_on_plateau())

    config = configure(strategy, 4, batch_size=8, microbatches=2)
    trainer = fit(
        config, lambda rngs: Weight(1.0), {"x": np.arange(8.0)}, product, make_optimizer=optimizer
    )
    assert trainer.state.opt_state[1].best_value == 3.5


def test_a_schedule_free_optimizer_is_evaluated_at_its_own_parameters(strategy):
    optimizer = optax.contrib.schedule_free_sgd(1.0)
    params, state = jnp.array(0.0), optimizer.init(jnp.array(0.0))
    for _ in range(4):
        updates, state = optimizer.update(jnp.array(1.0), state, params)
        params += updates
    expected = float(optax.contrib.schedule_free_eval_params(state, params))
    assert abs(expected - params) > 0.1

    config = configure(strategy, 2, steps=4)
    trainer = fit(
        config, zero_weight, {"x": np.ones(32)}, product, make_optimizer=lambda: optimizer
    )
    assert trainer.evaluate("train")["loss"] == pytest.approx(expected)
    assert trainer.model.w[...] == pytest.approx(expected)


@pytest.mark.every_strategy
def test_the_moving_average_is_sharded_and_evaluated(strategy):
    config = configure(strategy, steps=2, ema_decay=0.9)
    trainer = fit(config, lambda rngs: Weight(np.zeros(8)), {"x": np.full((32, 8), 8.0)}, product)
    assert w(trainer) == pytest.approx(-2)
    assert trainer.model.w[...] == pytest.approx(0.9 * -0.1 + 0.1 * -2)
    assert trainer.evaluate("train")["loss"] == pytest.approx(8 * -0.29)
    assert trainer.state.ema["w"].sharding == trainer.state.params["w"].sharding


def test_a_scalar_is_the_batchs_loss_and_is_averaged_by_rows(strategy):
    config = configure(strategy, 2, batch_size=8, microbatches=2)
    trainer = fit(config, lambda _: Weight(1.0), np.arange(11.0), lambda m, x, _: (m.w * x).sum())
    assert w(trainer) == 1 - 28
    assert trainer.evaluate("train")["loss"] == pytest.approx(-27 * (8 * 28 + 3 * 27) / 11)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda m, b, c: {"error": m.w * b["x"]}, "One must be 'loss'"),
        (lambda m, b, c: (m.w * b["x"]).ravel(), r"shape \(6,\), but the batch has 2 rows"),
        (lambda m, b, c: Mean(m.w * b["x"], jnp.ones((2, 5))), "weights of shape"),
        (lambda m, b, c: (m.w * b["x"], 1), "is a tuple"),
        (lambda m, b, c: {"loss": m.w * b["x"], "step": 1}, "'step'.*something else"),
    ],
)
def test_a_malformed_loss_is_explained(loss, message):
    with pytest.raises(meshfit.UsageError, match=message):
        fit(configure(batch_size=2), zero_weight, TOKENS, loss)


def test_writing_a_parameter_in_the_loss_is_refused():
    def loss(model, batch, ctx):
        model.w[...] *= 0.5
        return product(model, batch, ctx)

    with pytest.raises(meshfit.UsageError, match=r"wrote to the parameter w.*after_update"):
        fit(configure(), zero_weight, {"x": np.ones(32)}, loss)


def test_memory_and_matmuls_do_not_grow_with_microbatches():
    def compiled(count):
        config = configure(devices=1, batch_size=64 * count, microbatches=count)
        data = {**regression(), "mask": np.ones(96)}
        engine = (
            trainer := make(
                config,
                lambda rngs: MLP(rngs, 2048),
                data,
                lambda m, b, c: Mean(squared_error(m, b, c), b["mask"]),
            )
        )._engine
        lowered = lower_step(trainer._engine.program, engine.example(), 1)
        return lowered.compile().memory_analysis().temp_size_in_bytes, lowered.as_text().count(
            "dot_general"
        )

    (_, plain), (few, matmuls), (many, _) = compiled(1), compiled(2), compiled(32)
    assert many < 1.1 * few
    assert matmuls == plain


@pytest.mark.slow
@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(
    strategy=st.sampled_from(["pmap", "jit", "zero1", "fsdp"]),
    devices=st.sampled_from([8, 3, 2, 1]),
    microbatches=st.sampled_from([3, 1, 2, 5]),
    batch_size=st.integers(5, 41),
    density=st.sampled_from([0.5, 0.05, 1.0]),
)
def test_any_arrangement_matches_a_plain_loop(strategy, devices, microbatches, batch_size, density):
    data, rng = regression(50), np.random.default_rng(batch_size)
    data["mask"] = rng.random((50, 8)) < density
    data["weight"] = rng.random(50).astype("f") * (rng.random(50) < density)

    def loss(model, batch, ctx):
        y = model(batch["x"])
        penalty = (model.up.kernel[...] ** 2).mean()
        return (
            Mean((y - batch["y"]) ** 2, batch["mask"])
            + 0.5 * Mean(y[:, 0] ** 2, batch["weight"])
            + penalty
        )

    def reference(model, batch):
        y, mask, weight = model(batch["x"]), batch["mask"], batch["weight"]
        first = ((y - batch["y"]) ** 2 * mask).sum() / jnp.maximum(mask.sum(), 1)
        second = (y[:, 0] ** 2 * weight).sum() / jnp.maximum(weight.sum(), 1e-30)
        return first + 0.5 * second + (model.up.kernel[...] ** 2).mean()

    config = configure(strategy, devices, steps=4, batch_size=batch_size, microbatches=microbatches)
    config.optimizer.update(learning_rate=0.1, options={"momentum": 0.9})
    expected = plain_loop(MLP(nnx.Rngs(0)), data, reference, batch_size, 4)
    assert_close(fit(config, MLP, data, loss).state.params, expected)
