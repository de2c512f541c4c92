"""`meshfit.debug` on one step: its table, its examples' losses, and each kind of fault."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import MLP, Weight, assert_same, configure, make, mlp, regression

import meshfit
from meshfit.layers import Stack


def here(lines_on=0):
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + lines_on}"


def rms(x):
    return float(np.sqrt(np.mean(np.square(x))))


class Deep(nnx.Module):
    def __init__(self, rngs):
        self.layers = Stack(lambda rngs: nnx.Linear(16, 16, rngs=rngs), 4, rngs=rngs)
        self.head = nnx.Linear(16, 8, rngs=rngs)

    def __call__(self, x):
        return self.head(self.layers(x))


@pytest.mark.parametrize(
    "layout",
    [
        {"strategy": "pmap", "devices": 2, "microbatches": 2, "remat": ("Linear",)},
        {"strategy": "fsdp", "devices": 4, "microbatches": 4, "strategy__stages": 2},
        {"strategy": "jit", "devices": 1, "microbatches": 3},
    ],
    ids=["pmap", "pipeline", "exact"],
)
def test_the_table_and_the_largest_losses_are_those_of_numpy(layout):
    data = regression()
    data["y"][21] += 30  # A wrong label, in the second batch.
    trainer = mlp(**layout, model=Deep, data=data, steps=1, optimizer__learning_rate=0.01)
    trainer.fit()
    before = jax.device_get(trainer.state)
    found = meshfit.debug(trainer)
    assert_same(jax.device_get(trainer.state), before)
    assert (found.step, found.ok, found.culprit, found.line, found.examples) == (
        2,
        True,
        None,
        None,
        [],
    )

    layers, head = before.params["layers"], before.params["head"]
    kernels, biases = [*layers["kernel"], head["kernel"]], [*layers["bias"], head["bias"]]
    values = [data["x"][16:32].astype(float)]
    for kernel, bias in zip(kernels, biases, strict=True):
        values.append(values[-1] @ kernel + bias)
    errors = values[-1] - data["y"][16:32]
    rows, cotangent = {row.path: row for row in found.modules}, 2 * errors / errors.size
    paths = [*(f"layers/{i}" for i in range(4)), "head"]
    assert list(rows) == [*paths[:4], "layers", "head", ""]
    for i, path in reversed(list(enumerate(paths))):
        norm = np.hypot(np.linalg.norm(values[i].T @ cotangent), np.linalg.norm(cotangent.sum(0)))
        row, output = rows[path], values[i + 1]
        got = row.output.rms, row.output.largest, row.cotangent.rms, row.grad_norm
        assert got == pytest.approx((rms(output), abs(output).max(), rms(cotangent), norm), 1e-4)
        cotangent = cotangent @ kernels[i].T
    losses = dict(enumerate((errors**2).mean(1), start=16))
    assert dict(found.example_losses[""]) == pytest.approx(losses, 1e-4)
    assert found.example_losses[""][0][0] == 21
    assert "layers/3" in str(found) and "\n21 " in str(found)


def test_a_mean_that_goes_back_into_the_rows_is_no_loss_of_theirs():
    def loss(model, batch, ctx):
        y = model.w * batch["x"]
        return 3 * jnp.mean((y - y.mean()) ** 2) + model.w**2

    x = np.array([1, 2, 3, 10], np.float32)
    found = meshfit.debug(
        make(configure("jit", 2, batch_size=4), lambda _: Weight(1.0), {"x": x}, loss)
    )
    assert dict(found.example_losses[""]) == pytest.approx(dict(enumerate(3 * (x - 4) ** 2)))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_fault_in_the_data_is_named_as_that(value):
    data = regression()
    data["x"][5, 2] = value
    trainer = make(configure("jit", 2, batch_size=8), MLP, data, lambda m, b, _: m.up(b["x"]) ** 2)
    found = meshfit.debug(trainer)
    assert (found.ok, found.culprit, found.examples) == (False, None, [5])
    assert "the field 'x' holds" in found.headline


def test_a_weight_that_is_not_finite_is_named_with_its_layer():
    def model(rngs):
        deep = Deep(rngs)
        deep.layers.kernel[...] = deep.layers.kernel[...].at[2, 0, 0].set(jnp.nan)
        return deep

    found = meshfit.debug(mlp("fsdp", 2, model=model))
    assert (found.culprit, found.examples) == ("layers/2", [])
    assert "layers/2/kernel held NaN before the step" in found.headline


class Tokens(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.head = nnx.Embed(10, 4, rngs=rngs), nnx.Linear(4, 5, rngs=rngs)
        self.places = nnx.Param(jnp.zeros((6, 4)))

    def __call__(self, batch):
        return self.head(self.embed(batch["tokens"]) + self.places[...][batch["places"]])


def token_loss(model, batch, ctx):
    logits, labels = model(batch).reshape(-1, 5), batch["labels"].reshape(-1)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@pytest.mark.parametrize(
    ("field", "culprit", "words"),
    [
        ("tokens", "embed", "the index 12 is out of range for embed/embedding (0 to 9)"),
        ("labels", None, "the index 12 is out of range for the array that it is looked up in"),
        ("places", None, "the index 12 is out of range for places (0 to 5)"),
    ],
)
def test_an_index_out_of_range_is_named_with_its_table(field, culprit, words):
    data = {name: np.zeros((8, 3), np.int32) for name in ("tokens", "labels", "places")}
    data[field][6, 1] = 12
    found = meshfit.debug(make(configure("jit", 2, batch_size=8), Tokens, data, token_loss))
    assert (found.culprit, found.ok) == (culprit, field == "places")  # Plain indexing clamps.
    (text,) = found.notes or [found.headline]
    assert words in text and "the example at index 6 " in text


def test_a_mask_is_not_blamed_for_what_is_done_with_it():
    def loss(model, batch, ctx):
        logs = jax.nn.log_softmax(jnp.where(batch["y"] > -0.9, model(batch["x"]), -jnp.inf))
        return -(jax.nn.relu(batch["y"]) * logs).sum(-1)

    line = here(-2)
    found = meshfit.debug(make(configure("jit", 1, batch_size=8), MLP, regression(), loss))
    assert (found.culprit, found.line, found.operation) == (None, line, "mul")
    assert found.examples == np.flatnonzero((regression()["y"][:8] <= -0.9).any(1)).tolist()


def test_a_metric_that_is_nan_is_not_blamed():
    def loss(model, batch, ctx):
        return {"other": jnp.log(-model.w * batch["x"]), "loss": jnp.sqrt(model.w * batch["x"])}

    config, data = configure("pmap", 2, batch_size=4), {"x": np.float32([1, 1, -1, 1])}
    found = meshfit.debug(make(config, lambda _: Weight(1.0), data, loss))
    assert (found.operation, found.examples) == ("sqrt", [2])


def test_two_views_of_an_example_have_its_index():
    def loss(model, batch, ctx):
        both = model(jnp.concatenate([batch["x"], batch["x"] + 1]))
        both = jnp.log(both**2 + jnp.concatenate([batch["a"], batch["b"]])[:, None])
        return jnp.mean(both @ both.T)

    data = regression() | {"a": np.ones(96), "b": np.where(np.arange(96) == 2, -1e3, 1)}
    found = meshfit.debug(make(configure("jit", 2, batch_size=8), MLP, data, loss))
    assert (found.operation, found.examples) == ("log", [2])


@pytest.mark.parametrize(
    ("move", "expected"),
    [
        (lambda x, y: x[::-1], [1]),
        (lambda x, y: x[jnp.argsort(y)], [1]),
        (lambda x, y: x[jnp.arange(len(x)), :1], [1]),
        (lambda x, y: x + x[::-1], [1, 6]),
        (lambda x, y: jnp.roll(x, 1, 0), []),
    ],
    ids=["reversed", "sorted", "numbered", "mixup", "rolled"],
)
def test_rows_that_were_moved_keep_their_examples(move, expected):
    def loss(model, batch, ctx):
        return jnp.log(move(model.w * batch["x"], batch["y"])).mean()

    data = {"x": np.where(np.arange(8) == 1, -9.0, 1)[:, None], "y": np.arange(8) * 3 % 8}
    trainer = make(configure("jit", 2, batch_size=8), lambda _: Weight(1.0), data, loss)
    found = meshfit.debug(trainer)
    assert (found.operation, found.examples) == ("log", expected)
    assert [name for name, x in found.example_losses.get("", []) if np.isnan(x)] == expected


def test_a_reversed_batch_keeps_its_examples_losses():
    data, config = {"x": np.arange(8.0)}, configure("jit", 2, batch_size=8)
    trainer = make(config, lambda _: Weight(1.0), data, lambda m, b, _: m.w * b["x"][::-1])
    assert dict(meshfit.debug(trainer).example_losses[""]) == dict(enumerate(range(8)))


def test_a_later_phase_sees_the_update_of_an_earlier_one():
    def phases():
        return {
            "fall": meshfit.Phase(lambda m, b, _: m.w * b["x"], ["w"], optax.sgd(2.0)),
            "late": meshfit.Phase(lambda m, b, _: m.w * jnp.nan, ["w"], optax.sgd(1.0), every=2),
            "root": meshfit.Phase(lambda m, b, _: jnp.sqrt(m.w) * b["x"], ["w"], optax.sgd(1.0)),
        }

    line, config = here(-3), configure("pmap", 2, batch_size=4)
    data = {"train": {"x": np.ones(4, np.float32)}}
    methods = {
        "make_model": lambda _: Weight(1.0),
        "make_data": lambda: data,
        "make_phases": phases,
    }
    members = {name: staticmethod(x) for name, x in methods.items()}
    found = meshfit.debug(type("Phased", (meshfit.Trainer,), members)(config))
    assert (found.line, found.examples, list(found.losses)) == (line, [], ["fall", "root"])
    assert "sqrt gave NaN" in found.headline and "in phase 'root'" in found.headline


def test_the_replay_draws_as_the_step_does():
    trainer = mlp("pmap", 2, model=lambda rngs: MLP(rngs, dropout=0.5), microbatches=2, steps=1)
    found = meshfit.debug(trainer)
    trainer.fit()
    (line,) = trainer.history
    assert found.losses[""] == pytest.approx(line["loss"], 1e-6)
    assert found.modules[-1].grad_norm == pytest.approx(line["grad_norm"], 1e-5)


def test_an_overflow_of_the_loss_scale_is_no_fault():
    data = regression() | {"y": np.full((96, 8), 300, np.float32)}
    found = meshfit.debug(mlp("jit", 1, data=data, precision="float16"))
    assert found.ok and "overflows float16 at the loss scale of 32,768" in found.notes[0]


def test_an_eager_step_has_real_arrays():
    seen = []

    def loss(model, batch, ctx):
        errors = (model(batch["x"]) - batch["y"]) ** 2
        seen.append((float(errors.mean()), int(ctx.step), len(errors)))
        return errors

    config = configure("fsdp", 4, batch_size=12, microbatches=2, remat=("Linear",))
    found = meshfit.debug(make(config, Deep, regression(), loss), eager=True)
    data, model = regression(), Deep(nnx.Rngs(0))
    expected = float(np.mean((model(data["x"][:12]) - data["y"][:12]) ** 2))
    assert seen == [(pytest.approx(expected, 1e-5), 0, 12)]
    assert found.losses[""] == pytest.approx(expected, 1e-5)
    first = data["x"][:12] @ model.layers.kernel[0] + model.layers.bias[0]
    assert (found.modules[0].path, found.modules[3].path) == ("layers/0", "layers/3")
    assert found.modules[0].output.rms == pytest.approx(rms(first), 1e-5)


def test_an_eager_step_names_the_module_of_a_nan():
    class Root(nnx.Module):
        def __call__(self, x):
            return jnp.sqrt(x + 5)

    def model(rngs):
        return nnx.Sequential(Root(), nnx.Linear(16, 8, rngs=rngs))

    data = regression()
    data["x"][3] = -9
    found = meshfit.debug(mlp("pmap", 2, model=model, data=data), eager=True)
    assert (found.culprit, found.examples) == ("layers/0", [3])
