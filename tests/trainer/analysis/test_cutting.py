"""The exact path under microbatches: what it saves, and what it must leave as it is."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from support import MLP, assert_close, configure, fit, lowered, make, plain_loop, regression

import meshfit
from meshfit import Phase, UsageError, layers

DATA = regression(40)


def spread(model, batch, ctx=None):
    return model(batch["x"]).std(0).mean()


def deep(rngs, width=256):
    sizes = [16, *[width] * 6, 8]
    dense = (nnx.Linear(a, b, rngs=rngs) for a, b in zip(sizes, sizes[1:], strict=False))  # noqa: RUF007
    return nnx.Sequential(*(x for layer in dense for x in (layer, jnp.tanh)))


class Centred(nnx.Module):
    def __init__(self, rngs):
        self.before, self.after = deep(rngs), nnx.Linear(8, 8, rngs=rngs)

    def __call__(self, x):
        x = self.before(x)
        return self.after(x - x.mean(0))


def by_hand(model, batch, ctx):
    def one(x):
        for layer in model.layers[::2]:
            x = jnp.tanh(x @ layer.kernel[...])
        return x

    return jax.vmap(one)(batch["x"]).std()


def token_mean(model, batch, ctx):
    labels, mask = batch["y"].argmax(-1), batch["y"][:, 0] > 0
    losses = optax.softmax_cross_entropy_with_integer_labels(model(batch["x"]), labels)
    return (losses * mask).sum() / mask.sum()


@pytest.mark.parametrize(
    ("model", "loss"),
    [
        (deep, spread),
        (Centred, spread),
        (deep, by_hand),
        (lambda rngs: nnx.Linear(16, 2048, rngs=rngs), token_mean),
    ],
    ids=["in the loss", "in the model", "with no call", "logits"],
)
def test_a_loss_that_mixes_rows_still_saves_memory(model, loss):
    def temporaries(count):
        config = configure("pmap", 2, batch_size=16384, microbatches=count)
        return (
            lowered(make(config, model, DATA, loss)).compile().memory_analysis().temp_size_in_bytes
        )

    assert temporaries(8) <= temporaries(1) / 4


def test_the_start_says_why_where_and_at_what_cost(capsys):
    fit(configure("jit", 2, batch_size=8, microbatches=2), MLP, DATA, spread)
    line = f"{__file__}:{spread.__code__.co_firstlineno + 1}"
    said = capsys.readouterr().out
    assert f"exact path  reduce_sum sums over rows, at {line}." in said
    assert "one more forward pass, and 256 B for the whole batch" in said


def test_a_mean_that_is_proven_is_not_blamed_for_what_stands_beside_it(capsys):
    def loss(model, batch, ctx):
        mean = model(batch["x"]).mean()
        return {"loss": mean, "largest": batch["x"].max(0).max()}

    fit(configure("pmap", 2, batch_size=8), MLP, DATA, loss)
    line = f"{__file__}:{loss.__code__.co_firstlineno + 2}"
    assert f"reduce_max mixes rows, at {line}." in capsys.readouterr().out


def normed(rngs):
    return nnx.Sequential(nnx.Linear(16, 8, rngs=rngs), nnx.BatchNorm(8, momentum=0.5, rngs=rngs))


class LinenNormed(nn.Module):
    centres: bool = False

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(not train, momentum=0.5)(nn.Dense(8)(x))
        return x - x.mean(0) if self.centres else x


def linen_normed(rngs, centres=False):
    return meshfit.from_linen(LinenNormed(centres), DATA["x"][:1], rngs=rngs)


def in_a_stack(rngs):
    class Block(nnx.Module):
        def __init__(self, rngs):
            self.inner, self.out = normed(rngs), nnx.Linear(8, 16, rngs=rngs)

        def __call__(self, x, count=None):
            x = self.inner(x) if count is None else interleaved(self.inner, x, count)
            return self.out(x - x[0])

    return layers.Stack(Block, 2, rngs=rngs)


def interleaved(call, x, count):
    """`call` on each microbatch in turn, with the results in the batch's order."""
    order = np.argsort(np.concatenate([np.arange(i, len(x), count) for i in range(count)]))
    return jnp.concatenate([call(x[i::count]) for i in range(count)])[order]


@pytest.mark.parametrize(
    ("model", "strategy", "size"),
    [
        (normed, "pmap", 12),
        (normed, "fsdp", 11),
        (linen_normed, "jit", 10),
        (in_a_stack, "jit", 12),
    ],
)
def test_batch_statistics_stay_per_microbatch(model, strategy, size, capsys):
    def loss(y):
        return (jax.nn.softmax(y, 0) * y).sum() / 10

    def plain(model):
        x = DATA["x"][:size]
        return loss(
            model(x, count=3) if isinstance(model, layers.Stack) else interleaved(model, x, 3)
        )

    config = configure(strategy, 2, batch_size=size, microbatches=3)
    trainer = fit(config, model, DATA, lambda model, batch, ctx: loss(model(batch["x"])))
    expected = model(nnx.Rngs(0))
    expected.train()
    grads = nnx.jit(nnx.grad(plain))(expected)
    params = jax.tree.map(jnp.subtract, nnx.state(expected, nnx.Param), grads)
    assert_close(trainer.state.params, nnx.to_pure_dict(params))
    assert_close(trainer.state.variables, nnx.to_pure_dict(nnx.state(expected, nnx.BatchStat)))
    assert "BatchNorm's are per microbatch, of 4 rows" in capsys.readouterr().out


@pytest.mark.parametrize("is_proven", [True, False])
@pytest.mark.parametrize("is_time_major", [False, True])
def test_two_calls_take_turns_in_each_microbatch_on_either_path(is_proven, is_time_major):
    data = DATA["x"][:, None] * np.arange(1.0, 4, dtype="float32")[:, None]

    def views(model, x):
        x = x.swapaxes(0, 1) if is_time_major else x
        y = model(x) * model(1 + 2 * x[..., ::-1])
        return y.swapaxes(0, 1) if is_time_major else y

    def loss(model, x, ctx):
        y = views(model, x)
        return y if is_proven else {"loss": y, "spread": y.std()}

    trainer = fit(configure("jit", 2, batch_size=8, microbatches=2), normed, data, loss)
    expected = normed(nnx.Rngs(0))
    plain = nnx.grad(lambda model: sum(views(model, data[i:8:2]).mean() for i in range(2)) / 2)
    params = jax.tree.map(jnp.subtract, nnx.state(expected, nnx.Param), nnx.jit(plain)(expected))
    assert_close(trainer.state.params, nnx.to_pure_dict(params))
    assert_close(trainer.state.variables, nnx.to_pure_dict(nnx.state(expected, nnx.BatchStat)))


@pytest.mark.parametrize("rows", [8, 4])
def test_statistics_are_never_cut_along_an_axis_that_only_looks_like_the_rows(rows):
    def loss(model, x, ctx):
        return model(x.swapaxes(0, 1) if rows == 8 else x[:rows]).std()

    config = configure("jit", 1, batch_size=8, microbatches=2)
    with pytest.raises(UsageError, match="not clear which axis.*rows on the first axis"):
        fit(config, normed, np.ones((8, 8, 16), "float32"), loss)


def test_the_start_says_only_what_is_true_of_the_statistics(capsys):
    def spectral(rngs):
        return nnx.SpectralNorm(nnx.Linear(16, 8, rngs=rngs), rngs=rngs)

    config = configure("jit", 1, batch_size=8, microbatches=2)
    fit(config, spectral, DATA, spread)
    assert "BatchNorm" not in capsys.readouterr().out
    fit(config, normed, DATA, lambda model, batch, ctx: model(batch["x"][:3]).std())
    assert "lacks some of the batch's rows measures all of that" in capsys.readouterr().out


def test_statistics_that_cannot_be_per_microbatch_are_refused_with_the_line():
    config = configure("jit", 1, batch_size=8, microbatches=2)
    with pytest.raises(
        UsageError, match=r"sums over rows, at .*test_cutting.py:\d+.*microbatches=1"
    ):
        fit(config, lambda rngs: linen_normed(rngs, centres=True), DATA, spread)


@pytest.mark.parametrize("is_given", [False, True], ids=["its own stream", "ctx.rngs"])
def test_each_microbatch_and_each_call_draws_anew_and_the_gradient_uses_that_draw(is_given):
    def model(rngs):
        return nnx.Dict(w=nnx.Param(jnp.ones((8, 64))), drop=nnx.Dropout(0.5, rngs=rngs))

    def loss(model, rows, ctx):
        a, b = (model.drop(model.w[rows], rngs=ctx.rngs if is_given else None) for _ in range(2))
        kept = meshfit.metrics.Collect((a, b), np.stack)
        return {"loss": (a + 2 * b).sum(), "kept": kept}

    trainer = fit(configure("jit", 2, batch_size=8, microbatches=4), model, np.arange(8), loss)
    a, b = np.array(trainer.history[0]["kept"])
    assert len(np.unique(np.concatenate([a, b]), axis=0)) == 16
    assert_close(trainer.state.params["w"], 1 - a - 2 * b)


def test_a_draw_that_all_rows_share_is_the_same_in_every_microbatch():
    class Noisy(nnx.Module):
        def __init__(self, rngs):
            self.w, self.rngs = nnx.Param(jnp.ones(())), rngs.fork()

        def __call__(self, x):
            return x + self.w * self.rngs.normal(())

    config = configure("jit", 1, batch_size=8, microbatches=4)
    trainer = fit(config, Noisy, np.zeros(8), lambda model, x, ctx: model(x).var())
    assert trainer.history[0]["loss"] < 1e-12


class Hooked(MLP):
    def __call__(self, x, seen):
        seen(hidden := jnp.tanh(self.up(x)))
        return self.down(hidden)


class Filling(MLP):
    def __call__(self, x, found):
        found.append(hidden := jnp.tanh(self.up(x)))
        return self.down(hidden)


class Keeping(MLP):
    def __call__(self, x):
        self.sow(nnx.Intermediate, "hidden", hidden := jnp.tanh(self.up(x)))
        self.has_run = True
        return self.down(hidden)


def hooked(model, batch, ctx=None):
    seen = []
    return model(batch["x"], seen.append).std() + seen[-1].std()


def filled(model, batch, ctx=None):
    return model(batch["x"], found := []).std() + sum(x.std() for x in found)


def kept(model, batch, ctx=None):
    return model(batch["x"]).std() + model.has_run * model.hidden[0].std()


def two_views(model, batch, ctx=None):
    a, b = jnp.split(model(jnp.concatenate([batch["x"], -batch["x"]])), 2)
    labels = np.arange(10)  # It takes no other number of rows.
    return optax.softmax_cross_entropy_with_integer_labels(a @ b.T, labels).mean()


def penalised(model, batch, ctx=None):
    slopes = jax.grad(lambda x: model(x).sum())(batch["x"])
    return spread(model, batch) + jnp.linalg.norm(slopes)


def in_chunks(model, batch, ctx=None):
    hidden, labels = jnp.tanh(model.up(batch["x"]))[:, None], batch["y"].argmax(-1)[:, None]
    return layers.cross_entropy(model.down, hidden, labels).std()


@pytest.mark.parametrize(
    ("model", "loss"),
    [
        (Hooked, hooked),
        (Filling, filled),
        (Keeping, kept),
        (MLP, two_views),
        (MLP, penalised),
        (MLP, in_chunks),
    ],
)
def test_calls_of_many_kinds_give_the_plain_gradient(model, loss):
    config = configure("fsdp", 2, batch_size=10, microbatches=3)
    expected = plain_loop(model(nnx.Rngs(0)), DATA, loss, 10, 1, optax.sgd(1.0))
    assert_close(fit(config, model, DATA, loss).state.params, expected)


def test_with_remat_bfloat16_adapters_phases_and_a_loop_of_ones_own(capsys):
    def train(strategy, devices, microbatches):
        config = configure(strategy, devices, steps=3, batch_size=8, microbatches=microbatches)
        config.update(remat=(MLP,), precision="bfloat16", lora={"rank": 2})
        phases = {name: Phase(spread, name, optax.sgd(0.5)) for name in ("up", "down")}
        trainer = make(config, MLP, DATA, meshfit.Trainer.loss, make_phases=lambda: phases)
        del type(trainer).loss
        with trainer.training() as run:
            while not run.finished:
                run.train_on({"x": DATA["x"][8 * run.step :][:8]})
        return jax.device_get(trainer.state.params)

    alone = train("jit", 1, 1)
    assert "exact path" not in capsys.readouterr().out and abs(alone["down"]["lora_b"]).max() > 0.02
    assert_close(train("pmap", 2, 2), alone, 2e-3)
    assert "exact path" in capsys.readouterr().out


def test_narrow_weights_add_up_their_gradients_in_float32():
    def model(rngs):
        zeros = nnx.initializers.zeros
        return nnx.Linear(
            1, 1, use_bias=False, param_dtype="bfloat16", kernel_init=zeros, rngs=rngs
        )

    config = configure("jit", 1, batch_size=1024, microbatches=512)
    trainer = fit(config, model, np.ones((1024, 1)), lambda model, x, ctx: model(x).sum())
    assert trainer.state.params["kernel"] == -1024  # In bfloat16, the sum would stop at 512.


def test_the_balance_of_experts_is_that_of_the_whole_batch():
    def model(rngs):
        return layers.Stack(lambda rngs: layers.Experts(16, 8, 4, 2, rngs=rngs), 2, rngs=rngs)

    def loss(model, batch, ctx):
        return meshfit.Mean(model(batch["x"]) ** 2) + layers.balance_loss(model, ctx)

    whole, cut = (
        fit(configure(*way, batch_size=12, microbatches=count, remat="Experts"), model, DATA, loss)
        for way, count in ((("jit", 1), 1), (("pmap", 2), 3))
    )
    assert_close(cut.state.params, whole.state.params)
    assert_close(cut.history[0]["expert_imbalance"], whole.history[0]["expert_imbalance"])


@pytest.mark.parametrize(("loss", "most"), [(lambda y: y, 3), (lambda y: y.std(), 4)])
def test_the_loss_is_traced_a_few_times_and_never_with_more_rows_than_the_batch(loss, most):
    sizes = []

    def counted(model, batch, ctx):
        sizes.append(len(batch["x"]))
        return loss(model(batch["x"]))

    config = configure("jit", 2, batch_size=16, microbatches=2, remat=(nnx.Linear,))
    trainer = fit(config, MLP, DATA, counted)
    assert len(sizes) <= most
    assert meshfit.plan(trainer, "1GiB").best and max(sizes) == 16


def test_a_plug_in_that_maps_the_step_takes_the_exact_path_too():
    expected = plain_loop(MLP(nnx.Rngs(0)), DATA, spread, 8, 1, optax.sgd(1.0))
    trainer = fit(configure("plugins:Named", 4, batch_size=8), MLP, DATA, spread)
    assert_close(trainer.state.params, expected)
