import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from mixture import every_expert
from support import assert_close, configure, hazards, make, regression

from meshfit import Mean, UsageError, layers
from meshfit.layers import Experts, balance_loss

X = np.random.default_rng(0).normal(size=(4, 24, 16)).astype(np.float32)


@pytest.mark.parametrize("top_k, shift", [(1, 0), (2, 9)], ids=["even", "all choose the same"])
def test_no_token_is_dropped_in_values_or_gradients(top_k, shift):
    graph, state = nnx.split(nnx.jit(lambda: Experts(16, 8, 8, top_k, rngs=nnx.Rngs(0)))())

    def both(call):
        def total(state, x):
            out = call(state, x)
            return jnp.sin(out / (1 + shift) ** 2).mean(), out / (1 + shift) ** 2

        return jax.jit(jax.grad(total, (0, 1), has_aux=True))(state, X + shift)

    def plain(state, x):
        return every_expert(**nnx.to_pure_dict(state), x=x, top_k=top_k)

    assert_close(both(lambda s, x: nnx.merge(graph, s)(x)), both(lambda s, x: plain(s, x)[0]))
    busiest = jax.jit(plain)(state, X + shift)[2].mean((0, 1)).max()
    assert (busiest == 1) == bool(shift)


class Steered(nnx.Module):
    """Token i of the identity matrix has the probability 1/2 for expert i, and 1/6 for the rest."""

    def __init__(self, rngs):
        self.experts = Experts(4, 2, 4, 1, rngs=rngs)
        self.experts.router[...] = jnp.eye(4) * np.log(3)


def test_the_balance_and_the_log_are_of_the_whole_batchs_unmasked_tokens():
    chosen = np.array([[0, 0], [0, 1], [0, 3], [2, 3], [0, 3]])
    data = {"x": np.eye(4, dtype="f")[chosen], "mask": chosen != 3}

    def loss(model, batch, ctx):
        out = model.experts(batch["x"].reshape(-1, 4), batch["mask"].ravel())
        return Mean(0 * out.reshape(batch["x"].shape)) + balance_loss(model, ctx)

    config = configure("pmap", 2, batch_size=5, microbatches=2, steps_per_call=1, remat="Experts")
    trainer = make(config, Steered, data, loss)
    trainer.fit()
    shares = np.array([5, 1, 1, 0]) / 7
    (line,) = trainer.history
    assert line["loss"] == pytest.approx(4 * (shares * (1 / 6 + shares / 3)).sum())
    assert line["expert_imbalance"] == pytest.approx(4 * 5 / 7)


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2])
def test_every_layer_takes_float8_as_bfloat16(dtype):
    def outputs(x):
        rngs, heads = nnx.Rngs(0), x.reshape(4, 24, 2, 8)
        return (
            layers.attention(heads, heads.astype("float32"), heads, scale=x[0, 0, 0]),
            layers.cross_entropy(nnx.Linear(16, 5, rngs=rngs), x, np.ones((4, 24), int)),
            layers.Stack(lambda rngs: nnx.Linear(16, 16, rngs=rngs), 2, rngs=rngs)(x),
            Experts(16, 8, 2, 2, rngs=rngs)(x),
        )

    got, expected = (jax.eval_shape(outputs, X.astype(each)) for each in (dtype, jnp.bfloat16))
    assert got == expected and got[0].dtype == jnp.float32


@pytest.mark.parametrize(
    "act, message",
    [
        (lambda r: Experts(16, 8, 2, 3, rngs=r), "top_k=3 is more than count=2"),
        (lambda r: Experts(16, 0, 2, 1, rngs=r), "hidden=0"),
        (lambda r: Experts(8, 8, 2, 1, rngs=r)(X), r"\(batch, ..., 8\)"),
        (lambda r: Experts(16, 8, 2, 1, rngs=r)(X, X[0]), r"shape \(4, 24\)"),
        (lambda r: balance_loss(Experts(16, 8, 2, 1, rngs=r), None), "in a trainer's loss"),
    ],
)
def test_misuse_is_named(act, message):
    with pytest.raises(UsageError, match=message):
        jax.eval_shape(lambda: act(nnx.Rngs(0)))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda model, x: x, "no call of Experts"),
        (lambda model, x: jax.checkpoint(lambda x: model(x))(x), "cannot see a call"),
        (lambda model, x: x + model(x[:3]).sum(), "rows on the first axis"),
    ],
)
def test_a_balance_that_would_miss_tokens_is_refused(call, message):
    def loss(model, batch, ctx):
        return call(model, batch["x"]) + balance_loss(model, ctx)

    trainer = make(configure(), lambda rngs: Experts(16, 8, 2, 1, rngs=rngs), regression(), loss)
    with pytest.raises(UsageError, match=message):
        hazards(trainer)
