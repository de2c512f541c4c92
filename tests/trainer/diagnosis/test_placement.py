import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P
from support import (
    MLP,
    Weight,
    assert_close,
    assert_same,
    configure,
    fit,
    live_bytes,
    logged,
    make,
    mlp,
    plain_mlp,
    regression,
    squared_error,
    trained,
)

import meshfit

ADAM = {"optimizer__name": "adam", "optimizer__options": {}, "optimizer__learning_rate": 1e-3}


def wide(rngs):
    return MLP(rngs, width=1024)


@pytest.mark.every_strategy
def test_linear_model_matches_a_numpy_loop(strategy, tmp_path):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(640, 16)).astype("f"), rng.normal(size=(640, 1)).astype("f")
    config = configure(
        strategy,
        steps=5,
        batch_size=128,
        optimizer__learning_rate=0.01,
        log_every=1,
        workdir=tmp_path,
    )
    trainer = make(
        config, lambda rngs: nnx.Linear(16, 1, rngs=rngs), {"x": x, "y": y}, squared_error
    )
    kernel, bias = (np.array(trainer.state.params[name], float) for name in ("kernel", "bias"))
    losses = []
    for rows, targets in zip(x.reshape(5, 128, 16), y.reshape(5, 128, 1), strict=True):
        error = rows @ kernel + bias - targets
        losses.append((error**2).mean())
        kernel -= 0.01 * 2 * rows.T @ error / 128
        bias -= 0.01 * 2 * error.mean(0)
    trainer.fit()
    assert_close(trainer.state.params, {"kernel": kernel, "bias": bias})
    np.testing.assert_allclose([line["loss"] for line in logged(tmp_path)], losses, 1e-5)


@pytest.mark.every_strategy
def test_devices_hold_the_same_after_fit(strategy):
    before = live_bytes()
    trainer = trained(strategy, model=wide, **ADAM)
    held = live_bytes() - before
    assert 0 < held.max() <= 1.01 * held.min()
    if strategy == "fsdp":
        assert held.max() <= 1.1 * sum(x.nbytes for x in jax.tree.leaves(trainer.state)) / 8


def test_zero1_shards_the_optimizer_alone():
    state = trained("zero1", **ADAM).state
    assert all(x.is_fully_replicated for x in jax.tree.leaves(state.params))
    assert not any(x.is_fully_replicated for x in jax.tree.leaves(state.opt_state[1]) if x.ndim)


@pytest.mark.slow
@pytest.mark.newer_jax
def test_nothing_is_on_device_0_when_it_is_not_picked(strategy, tmp_path):
    def on_device_0():
        return {id(x) for x in jax.live_arrays() if jax.devices()[0] in x.devices()}

    class Look(meshfit.Callback):
        def on_step(self, run):
            assert on_device_0() <= before

    live_bytes()
    kept = jax.live_arrays()
    before = on_device_0()
    for steps in (2, 4):  # The second restores.
        trainer = mlp(
            strategy,
            (2, 3),
            model=lambda rngs: MLP(rngs, dropout=0.1),
            steps=steps,
            workdir=tmp_path,
            **ADAM,
        )
        trainer.fit([Look()])
        trainer.evaluate("train")
        model = trainer.model
        assert on_device_0() <= before
        assert {d.id for d in model.up.kernel[...].devices()} == {2, 3}
    del kept


def test_fsdp_splits_an_axis_that_divides_or_warns():
    class Awkward(nnx.Module):
        def __init__(self, rngs):
            self.table = nnx.Param(jnp.zeros((50257, 768)))
            self.odd = nnx.Param(jnp.zeros((1001, 1003)))

    trainer = make(configure("fsdp"), Awkward, regression(), squared_error)
    with pytest.warns(UserWarning, match=r"odd \(1001, 1003\)") as caught:
        params = trainer.state.params
    assert "table" not in str(caught[0].message)
    assert params["table"].addressable_shards[0].data.shape == (50257, 96)
    assert params["odd"].is_fully_replicated


OPTIMIZERS = {
    "adafactor": lambda: optax.adafactor(0.02, min_dim_size_to_factor=8),
    "muon": lambda: optax.contrib.muon(0.02),
    "partition": lambda: optax.partition(
        {"a": optax.adam(0.01), "b": optax.sgd(0.1)}, {"up": "a", "down": "b"}
    ),
    "multisteps": lambda: optax.MultiSteps(optax.adam(0.01), 2),
    "bfloat16": lambda: optax.adam(0.01),
    "noisy": lambda: optax.noisy_sgd(0.1, eta=1e-6, key=0),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.slow
def test_unusual_optimizers_keep_layout_and_dtype(strategy, name, tmp_path):
    dtype = jnp.bfloat16 if name == "bfloat16" else jnp.float32
    trainer = mlp(
        strategy,
        4,
        model=lambda rngs: MLP(rngs, param_dtype=dtype),
        methods={"make_optimizer": OPTIMIZERS[name]},
        steps=12,
        log_every=6,
        workdir=tmp_path,
    )

    def signature():
        return jax.tree.map(lambda x: (x.dtype, x.sharding.shard_shape(x.shape)), trainer.state)

    before = signature()
    trainer.fit()
    assert signature() == before
    first, second = logged(tmp_path)
    assert second["loss"] < first["loss"]


def test_a_source_of_jax_arrays_is_read_from_the_host(strategy, capsys):
    trainer = trained(strategy, data=jax.tree.map(jnp.asarray, regression()))
    assert capsys.readouterr().err.count("To free the device") == 1
    assert isinstance(trainer.data["train"]["x"], np.ndarray)
    assert_close(trainer.state.params, plain_mlp(6))


def annotated(rngs):
    init = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "model"))
    return MLP(rngs, kernel_init=init)


def test_a_model_with_flax_annotations_trains(strategy):
    assert_close(trained(strategy, model=annotated).state.params, plain_mlp(6))


def test_annotations_drive_tensor_parallelism():
    params = trained("fsdp", model=annotated, strategy__tensor=2).state.params
    assert params["up"]["kernel"].sharding.spec == P("data", "tensor")
    assert_close(params, plain_mlp(6))


class Distilling(nnx.Module):
    def __init__(self, rngs):
        self.student = MLP(rngs)
        self.teacher = nnx.Sequential(
            nnx.Linear(16, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        )


def test_frozen_parameters_have_no_gradient_decay_or_optimizer_state(strategy):
    def loss(model, batch, ctx):
        assert model.teacher.layers[2].deterministic and not model.student.dropout.deterministic
        return (model.student(batch["x"]) - model.teacher(batch["x"])) ** 2

    config = configure(strategy, steps=3, freeze="teacher", optimizer__weight_decay=0.1, **ADAM)
    trainer = make(config, Distilling, regression(), loss)
    before = jax.tree.map(np.array, trainer.state)
    trainer.fit()
    after = trainer.state
    assert_same(
        (after.params["teacher"], after.variables), (before.params["teacher"], before.variables)
    )
    assert (
        after.params["student"]["up"]["kernel"] != before.params["student"]["up"]["kernel"]
    ).all()
    moments = sum(x.size for x in jax.tree.leaves(after.opt_state[1]) if x.ndim)
    assert moments == 2 * (16 * 32 + 32 + 32 * 8 + 8)


def test_placement_names_a_stray_array_and_fit_warns_once():
    stray = jax.device_put(np.zeros((3000, 1000), "f"), jax.devices()[5])
    trainer = mlp(log_every=1, steps=40)
    with pytest.warns(UserWarning, match=r"(?s)Device 5 holds.*float32\[3000, 1000\]") as caught:
        trainer.fit()
    assert len(caught) == 1
    expected = live_bytes().tolist()  # First, since it collects other tests' garbage.
    placement = trainer.placement()
    assert list(placement.bytes.values()) == expected
    worst = placement.uneven[0]
    assert (worst.shape, worst.devices, worst.bytes, worst.name) == (stray.shape, (5,), 12e6, None)


def test_a_large_captured_array_gives_a_warning():
    table = np.ones((2000, 1000), "f")

    def loss(model, batch, ctx):
        return model.w * jnp.asarray(table)[batch["x"]]

    with pytest.warns(UserWarning, match=r"captures float32\[2000, 1000\]"):
        fit(configure(), lambda rngs: Weight(), {"x": np.arange(32)}, loss)


def test_dropping_a_trainer_frees_its_state():
    trainer = trained()
    kernel = weakref.ref(trainer.state.params["up"]["kernel"])
    del trainer
    live_bytes()
    assert kernel() is None
