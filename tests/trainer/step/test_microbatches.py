"""`ctx.gather` over microbatches, against one whole batch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import MLP, Weight, assert_close, configure, fit, make, plain_loop, regression, w

DATA = regression(38)


def contrast(a, b, real):
    logits = jnp.where(real, a @ b.T, -1e9)
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(len(a)))


def contrastive(model, batch, ctx):
    own = model(batch["x"])
    a, b, real = ctx.gather((own, batch["y"], ctx.mask))
    return {"loss": contrast(a, b, real) + ctx.gather((own**2).mean(-1)), "own": own.sum(-1)}


def plain(model, batch):
    own = model(batch["x"])
    return (contrast(own, batch["y"], True) + (own**2).mean(-1)).mean()


def test_a_contrastive_loss_sees_the_whole_batch(strategy):
    def outputs(model, batch, ctx):
        return batch["y"] - (ctx.gather(batch["y"]) * ctx.gather(ctx.mask)[:, None]).sum(0)

    config = configure(strategy, 4, batch_size=19, microbatches=3, steps=3)
    config.optimizer.learning_rate = 0.1
    trainer = make(config, MLP, DATA, contrastive, outputs=outputs)
    halves = [{name: x[i : i + 19] for name, x in DATA.items()} for i in (0, 19)]
    expected = np.mean([plain(MLP(nnx.Rngs(0)), half) for half in halves])
    assert_close(trainer.evaluate("train")["loss"], expected)
    centred = np.concatenate([half["y"] - half["y"].sum(0) for half in halves])
    assert_close(trainer.predict("train"), centred)
    trainer.fit()
    expected = plain_loop(MLP(nnx.Rngs(0)), DATA, plain, 19, 3, optax.sgd(0.1))
    assert_close(jax.device_get(trainer.state.params), expected)


class Tracked(Weight):
    def __init__(self, rngs):
        super().__init__(1.0)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.norm = nnx.BatchNorm(1, momentum=0.5, use_bias=False, use_scale=False, rngs=rngs)
        self.kept, self.calls = nnx.Variable(jnp.zeros(16)), nnx.Variable(0)


@pytest.mark.parametrize("strategy", ["jit", "pmap"])
def test_every_pass_draws_the_same_and_variables_are_written_once(strategy):
    def loss(model, x, ctx):
        model.norm(jnp.ones_like(x)[:, None] + 0 * x[:, None])
        whole = ctx.gather(model.dropout(model.w * x))
        model.kept[...] += whole
        model.calls[...] += 1
        return whole * whole.sum()

    x = np.arange(16, dtype="f") / 16
    trainer = fit(configure(strategy, 2, batch_size=16, microbatches=4), Tracked, x, loss)
    variables = jax.device_get(trainer.state.variables)
    kept = variables["kept"]
    assert 2 < np.count_nonzero(kept) < 14 and np.allclose(kept[kept > 0], 2 * x[kept > 0])
    assert_close(w(trainer), 1 - 2 * kept.sum() ** 2 / 16)
    # Batch statistics move once for each microbatch, as they do without a gather.
    assert (variables["calls"], variables["norm"]["mean"][0]) == (1, 1 - 0.5**4)


@pytest.mark.parametrize(
    ("loss", "gradient"),
    [
        (lambda m, x, ctx: ctx.gather(x * ctx.gather(m.w * x).sum()), 1.5 * 6),
        (lambda m, x, ctx: jax.checkpoint(ctx.gather)(m.w * x) * x.sum(), 1.5 * 6),
    ],
    ids=["of another gather", "inside a transform"],
)
def test_a_gather_may_be_anywhere(loss, gradient):
    config = configure("pmap", 2, batch_size=4, microbatches=2)
    assert w(fit(config, lambda _: Weight(), np.arange(4.0), loss)) == -gradient
