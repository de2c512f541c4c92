import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from support import assert_close, assert_same, configure, fit, make, mlp, regression, trained

import meshfit
from meshfit.planning.compiling import lower_step

EXAMPLE = np.zeros((1, 16), "f")


class Block(nn.Module):
    dropout: float

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(momentum=0.9)(
            nn.Dense(32, use_bias=False)(x), use_running_average=not train
        )
        return nn.Dropout(self.dropout, deterministic=not train)(nn.tanh(x))


class Net(nn.Module):
    dropout: float = 0.0

    @nn.compact
    def __call__(self, x, train):
        x = Block(self.dropout)(x, train)
        self.sow("intermediates", "hidden", x)
        init = nn.with_partitioning(nn.initializers.lecun_normal(), ("model", None))
        return nn.Dense(8, kernel_init=init)(x)


def net(rngs, dropout=0.0):
    return meshfit.from_linen(Net(dropout), EXAMPLE, rngs=rngs, train=False)


def noisy(rngs):
    return net(rngs, 0.3)


def linen_loop(params, stats, steps):
    optimizer, data = optax.sgd(0.1, momentum=0.9), regression()
    state = optimizer.init(params)

    @jax.jit
    def step(params, stats, state, x, y):
        def loss(params):
            variables = {"params": params, "batch_stats": stats}
            out, new = Net().apply(variables, x, train=True, mutable="batch_stats")
            return ((out - y) ** 2).mean(), new["batch_stats"]

        grads, stats = jax.grad(loss, has_aux=True)(params)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), stats, state

    for rows in np.arange(16 * steps).reshape(steps, 16):
        params, stats, state = step(params, stats, state, data["x"][rows], data["y"][rows])
    return params, stats


@pytest.mark.parametrize("remat", [(), ("Block",)])
def test_batch_statistics_match_a_linen_loop(strategy, remat):
    trainer = mlp(strategy, model=net, remat=remat)
    start = jax.tree.map(np.array, (trainer.state.params, trainer.state.variables))
    trainer.fit()
    params, stats = linen_loop(*start, 6)
    assert_close((trainer.state.params, trainer.state.variables), (params, stats))
    x = regression()["x"]
    assert_close(trainer.model(x), Net().apply({"params": params, "batch_stats": stats}, x, False))
    text = lower_step(trainer._engine.program, trainer._engine.example(), 1).as_text()
    assert (text.count("optimization_barrier") > 1) == bool(remat)  # Every step has one.


def test_it_is_created_sharded_and_resumes_bitwise(tmp_path):
    options = {"model": noisy, "strategy__tensor": 2}
    trained("fsdp", workdir=tmp_path, steps=2, **options)
    resumed = trained("fsdp", workdir=tmp_path, **options)
    assert resumed.state.params["Dense_0"]["kernel"].addressable_shards[0].data.shape == (16, 2)
    assert_same(resumed.state, trained("fsdp", **options).state)
    assert (
        resumed.state.params["Dense_0"]["bias"]
        != trained(model=net).state.params["Dense_0"]["bias"]
    ).all()


def test_dropout_masks_differ_between_devices_and_steps(strategy):
    class Masks(nn.Module):
        @nn.compact
        def __call__(self, index):
            return nn.Dropout(0.5)(self.param("w", nn.initializers.zeros, (16, 64))[index])

    def model(rngs):
        return meshfit.from_linen(Masks(), np.zeros(1, int), rngs=rngs)

    trainer = fit(
        configure(strategy, steps=2, batch_size=8), model, np.arange(16), lambda m, b, c: m(b)
    )
    assert len(np.unique(np.asarray(trainer.state.params["w"]) != 0, axis=0)) == 16


def test_a_frozen_submodule_stays_in_eval_mode():
    def loss(model, batch, ctx):
        return (model(batch["x"], train=ctx.training) - batch["y"]) ** 2

    trainer = fit(configure(freeze="Block_0"), noisy, regression(), loss)
    assert_close(trainer.state.variables["Block_0"]["BatchNorm_0"], {"mean": 0, "var": 1}, 0)


def test_other_methods_sown_losses_and_bfloat16():
    class Coder(nn.Module):
        def setup(self):
            self.encoder, self.decoder = nn.Dense(4), nn.Dense(16)

        def encode(self, x):
            z = self.encoder(x)
            self.sow("losses", "size", (z**2).sum(-1))
            seen.append(z.dtype)
            return z

        def __call__(self, x):
            return self.decoder(self.encode(x))

    class Wrapper(nnx.Module):
        def __init__(self, rngs):
            self.coder = meshfit.from_linen(Coder(), EXAMPLE, rngs=rngs)

    def loss(model, batch, ctx):
        y, sown = model.coder(batch["x"], mutable="losses")
        assert y.dtype == jnp.float32 and seen[-1] == jnp.bfloat16
        (size,) = sown["losses"]["size"]
        return meshfit.Mean((y - batch["x"]) ** 2) + 0.1 * meshfit.Mean(size)

    seen = []
    trainer = make(
        configure(precision="bfloat16", optimizer__learning_rate=0.1), Wrapper, regression(), loss
    )
    before = trainer.evaluate("train")["loss"]
    trainer.fit()
    assert trainer.evaluate("train")["loss"] < before
    model = trainer.model
    assert jax.jit(lambda x: model.coder.encode(x))(EXAMPLE).shape == (1, 4)
