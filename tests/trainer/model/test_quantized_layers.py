"""`config.quantize` on users' own models. The reference is an unquantised model on one device,
which is given the rounded kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from quantizing import rounded
from support import MLP, assert_close, configure, lowered, make, mlp, regression, squared_error

import meshfit
from meshfit import trees

DATA = regression(16)
# The layer and output axes of each kernel, where they are not (0, 1).
AXES = {"stack/up": (1, 1), "stack/down": (1, 1), "steps/Dense_0": (1, 1), "wide": (0, 2)}
EXPERTS = ("stack/gate", "stack/up", "stack/down")


class Block(nnx.Module):
    def __init__(self, rngs):
        self.up, self.down = nnx.Linear(16, 136, rngs=rngs), nnx.Linear(136, 16, rngs=rngs)

    def __call__(self, x):
        return x + self.down(jnp.tanh(self.up(x)))


class Mixed(nnx.Module):
    """Has inputs on two axes, an odd number of them, and blocks that devices split."""

    def __init__(self, rngs):
        self.stack = meshfit.layers.Stack(Block, 2, rngs=rngs)
        self.wide = nnx.LinearGeneral(16, (3, 25), rngs=rngs)
        self.head = nnx.LinearGeneral((3, 25), 8, axis=(-2, -1), rngs=rngs)

    def __call__(self, x):
        return self.head(self.wide(self.stack(x)))


class Step(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.tanh(nn.Dense(16)(x)), None


class Scanned(nn.Module):
    @nn.compact
    def __call__(self, x):
        steps = nn.scan(Step, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
        x = nn.DenseGeneral((3, 25), name="wide")(steps(name="steps")(x, None)[0])
        return nn.DenseGeneral(8, (-2, -1), name="head")(x)


class Squashed(nnx.Linear):
    def __call__(self, x):
        return jnp.tanh(super().__call__(x))


class Routed(nnx.Module):
    """Has stacked experts, and a linear layer with a call of its own."""

    def __init__(self, rngs):
        self.first, self.head = Squashed(16, 16, rngs=rngs), nnx.Linear(16, 8, rngs=rngs)
        experts = functools.partial(meshfit.layers.Experts, 16, 136, 4, 2)
        self.stack = meshfit.layers.Stack(lambda rngs: experts(rngs=rngs), 2, rngs=rngs)

    def __call__(self, x):
        return self.head(self.stack(3 * self.first(x)))


def scanned(rngs):
    return meshfit.from_linen(Scanned(), DATA["x"][:1], rngs=rngs)


def arrays(trainer):
    return {name: np.array(x) for name, x in trees.named(trainer.state.params).items()}


@functools.cache
def weights_of(model):
    shapes = trees.named(nnx.state(nnx.eval_shape(lambda: model(nnx.Rngs(0))), nnx.Param))
    rng = np.random.default_rng(0)
    return {
        name.removesuffix("/value"): rng.normal(0, 0.15, x.shape).astype("float32")
        for name, x in shapes.items()
    }


def all_rounded(weights, format):
    kernels = {n: AXES.get(n.removesuffix("/kernel"), ()) for n in weights if "kernel" in n}
    kernels |= {n: (2, 1) for n in EXPERTS if n in weights}
    return weights | {n: rounded(weights[n], format, *axes) for n, axes in kernels.items()}


def adapters_after_training(model, weights, strategy="jit", devices=1, **changes):
    changes = {"steps": 2, "steps_per_call": 1, "lora__rank": 2, **changes}
    methods = {"make_weights": lambda: weights}
    trainer = mlp(strategy, devices, model=model, data=DATA, methods=methods, **changes)
    trainer.fit()
    return {name: x for name, x in arrays(trainer).items() if "lora" in name}


@functools.cache
def expected(model, format):
    return adapters_after_training(model, all_rounded(weights_of(model), format))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


RULES = (("stack/up/kernel", (None, "tensor")), ("stack/down/kernel", ("tensor", None)))


@pytest.mark.every_strategy
@pytest.mark.parametrize(
    "model, format, strategy, changes",
    [
        (Mixed, "nf4", "fsdp", {"strategy__tensor": 2, "strategy__rules": RULES}),
        slow(Mixed, "nf4", "jit", {"strategy__stages": 2, "microbatches": 2, "remat": "Block"}),
        slow(scanned, "int8", "pmap", {"microbatches": 2, "remat": "Step"}),
        slow(Routed, "nf4", "fsdp", {"strategy__experts": 2}),
    ],
)
def test_adapters_learn_as_on_the_rounded_kernels(model, format, strategy, changes, capsys):
    got = adapters_after_training(model, weights_of(model), strategy, 4, quantize=format, **changes)
    assert "exact path" not in "".join(capsys.readouterr())
    assert_close(got, expected(model, format))
    assert all(abs(x).max() > 1e-3 for x in got.values())


@pytest.mark.slow
def test_mixed_precision_rounds_the_widened_kernels():
    train = functools.partial(adapters_after_training, MLP, precision="bfloat16")
    got = train(weights_of(MLP), quantize="nf4")
    assert_close(got, train(all_rounded(weights_of(MLP), "nf4")), 1e-4)
    assert abs(got["up/lora_b"]).max() > 1e-3


def penalised(model, batch, ctx):
    """Couples the rows, and takes derivatives of the model in both modes."""
    slopes = jax.grad(lambda x: model(x).sum())(batch["x"])
    along = jax.jvp(model, (batch["x"],), (batch["x"],))[1]
    return (slopes**2).mean() + along.std()


@pytest.mark.slow
def test_a_loss_may_differentiate_the_model_on_the_exact_path():
    def trained(weights, **changes):
        config = configure(devices=2, batch_size=16, freeze=("*/kernel",), **changes)
        trainer = make(config, MLP, DATA, penalised, make_weights=lambda: weights)
        trainer.fit()
        return arrays(trainer)["up/bias"]

    got = trained(weights_of(MLP), quantize="nf4", microbatches=2)
    assert_close(got, trained(all_rounded(weights_of(MLP), "nf4")))


@pytest.mark.parametrize(
    "model, shape", [(Mixed, "2x136x16"), (scanned, "2x16x16"), (Routed, "2x4x136x16")]
)
def test_the_backward_pass_is_given_no_widened_kernels(model, shape):
    changes = {"model": model, "data": DATA, "lora__rank": 2, "precision": "bfloat16"}
    text = lowered(mlp(devices=1, batch_size=8, quantize="nf4", **changes)).as_text()
    assert f"<{shape}xbf16" not in text and f"<{shape}xf32" not in text


class Tied(nnx.Module):
    """Reads one kernel itself, as well as through its layer."""

    def __init__(self, rngs):
        self.first = nnx.Linear(16, 8, param_dtype=jnp.bfloat16, rngs=rngs)
        self.last = nnx.Linear(16, 8, rngs=rngs)

    def __call__(self, x):
        return self.last(self.first(x) @ self.first.kernel.T)


def test_a_drawn_kernel_reads_as_its_values_and_cannot_be_assigned():
    changes = {"model": Tied, "freeze": ("*", "!last")}
    drawn = arrays(mlp(devices=1, **changes))["first/kernel"]
    trainer = mlp("fsdp", 4, quantize="nf4", **changes)
    stored = {n: (x.shape, str(x.dtype)) for n, x in arrays(trainer).items() if "kernel" in n}
    assert stored == {
        "first/kernel/codes": ((8, 8), "uint8"),
        "first/kernel/scales": ((1, 8), "float32"),
        "last/kernel": ((16, 8), "float32"),
    }
    model, values = trainer.model, rounded(drawn, "nf4").astype("float32")
    kernel = model.first.kernel
    assert (kernel.shape, kernel.dtype, kernel.ndim, kernel.size) == ((16, 8), "bfloat16", 2, 128)
    pure = nnx.to_pure_dict(nnx.state(model))["first"]["kernel"]
    for read in (kernel[...], kernel.T.T, jnp.asarray(kernel), kernel * 1, pure):
        np.testing.assert_array_equal(np.asarray(read, "float32"), values)
    x = DATA["x"]
    assert_close(model(x), model.last(x @ values @ values.T))
    with pytest.raises(meshfit.UsageError, match="cannot be assigned"):
        kernel[...] = values
    with pytest.raises(meshfit.UsageError, match="were cast or cut"):
        jax.tree.map(lambda x: x.astype("bfloat16"), model)(x)


def test_a_sum_over_the_states_leaves_is_refused():
    def decayed(model, batch, ctx):
        leaves = jax.tree.leaves(nnx.state(model, nnx.Param))
        return squared_error(model, batch, ctx) + jax.jit(lambda xs: sum(map(jnp.sum, xs)))(leaves)

    config = configure(devices=1, batch_size=16, lora__rank=2, quantize="int8")
    with pytest.raises(meshfit.UsageError, match=r"layers.py:\d+ computes with .* of down/kernel"):
        make(config, MLP, DATA, decayed).fit()


@pytest.mark.parametrize("freeze", [(), ("*/bias",)])
def test_there_must_be_a_frozen_kernel(freeze):
    with pytest.raises(meshfit.UsageError, match="finds no frozen linear kernel"):
        mlp(quantize="nf4", freeze=freeze).fit()
