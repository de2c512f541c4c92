"""Several losses in a step, against a plain alternating loop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import MLP, Weight, assert_close, assert_same, configure, logged, regression

import meshfit
from meshfit import Phase, RunError, UsageError

DATA = regression(38)


class Gan(nnx.Module):
    def __init__(self, rngs):
        self.generator = nnx.Linear(8, 16, rngs=rngs)
        self.critic = MLP(rngs)


def critic_loss(model, batch, ctx=None):
    def score(x):
        return model.critic(x).sum(-1)

    slopes = jax.grad(lambda x: score(x).sum())(batch["x"])
    return score(model.generator(batch["y"])) - score(batch["x"]) + 0.1 * (slopes**2).sum(-1)


def generator_loss(model, batch, ctx=None):
    return -model.critic(model.generator(batch["y"])).sum(-1)


def phased(phases, model=Gan, data=DATA, *args, methods=(), **changes):
    members = {
        "make_model": lambda _, rngs: model(rngs),
        "make_data": lambda _: {"train": data},
        "make_phases": lambda _: phases,
        **dict(methods),
    }
    return type("Phased", (meshfit.Trainer,), members)(configure(*args, **changes))


def gan(*args, **changes):
    phases = {
        "critic": Phase(critic_loss, "critic", optax.sgd(0.02, momentum=0.9)),
        "generator": Phase(generator_loss, ("generator",), every=2),
    }
    changes = {"steps": 5, "batch_size": 19, "optimizer__learning_rate": 0.05, **changes}
    return phased(phases, Gan, DATA, *args, optimizer__warmup_steps=4, **changes)


@pytest.fixture(scope="module")
def alternated():
    graph, state = nnx.split(Gan(nnx.Rngs(0)))
    params, speed = nnx.to_pure_dict(nnx.filter_state(state, nnx.Param)), None

    def gradient(loss, batch):
        def mean(params):
            model = nnx.merge(graph, state, copy=True)
            nnx.update(model, params)
            return loss(model, batch).mean()

        return jax.jit(jax.grad(mean))(params)

    for step in range(5):
        batch = {name: x[step % 2 * 19 :][:19] for name, x in DATA.items()}
        grads = gradient(critic_loss, batch)["critic"]
        speed = jax.tree.map(lambda v, g: 0.9 * v + g, speed, grads) if step else grads
        params["critic"] = jax.tree.map(lambda p, v: p - 0.02 * v, params["critic"], speed)
        if step % 2:
            grads, rate = gradient(generator_loss, batch)["generator"], 0.05 * step / 4
            params["generator"] = optax.tree.add_scale(params["generator"], -rate, grads)
    return params


@pytest.mark.slow
def test_phases_alternate_under_every_strategy_with_padding_and_a_resume(
    strategy, alternated, tmp_path
):
    options = {"microbatches": 1 + (strategy in ("pmap", "fsdp")), "workdir": tmp_path}
    gan(strategy, 4, steps=3, **options).fit()
    trainer = gan(strategy, 4, **options)
    trainer.fit()
    assert_close(jax.device_get(trainer.state.params), alternated)


def test_each_phase_logs_only_the_steps_that_it_ran_in(form, alternated, tmp_path):
    trainer = gan("jit", 2, log_every=1, workdir=tmp_path)
    trainer.fit()
    assert_close(jax.device_get(trainer.state.params), alternated)
    lines = logged(tmp_path)
    assert all("critic_loss" in line and "critic_grad_norm" in line for line in lines)
    rates = [line.get("generator_learning_rate") for line in lines]
    assert rates == pytest.approx([None, 0.0125, None, 0.0375, None])
    assert [line["step"] for line in lines if "generator_loss" in line] == [2, 4]


def test_evaluate_verify_and_plan_know_every_phase():
    trainer, model = gan("fsdp", 2), Gan(nnx.Rngs(0))
    expected = {"critic_loss": critic_loss, "generator_loss": generator_loss}
    expected = {name: float(loss(model, DATA).mean()) for name, loss in expected.items()}
    assert trainer.evaluate("train") == pytest.approx({"examples": 38, **expected}, abs=1e-5)
    assert meshfit.verify(trainer).ok
    assert meshfit.plan(trainer, "1GiB").best.source == "compiled"


class Pair(nnx.Module):
    def __init__(self, rngs):
        self.a, self.b, self.updates = Weight(), Weight(), nnx.Variable(jnp.zeros(()))


def test_a_bad_phase_holds_back_the_one_before_it(form):
    phases = {
        "a": Phase(lambda model, x, ctx: model.a.w * jnp.ones_like(x), "a"),
        "b": Phase(lambda model, x, ctx: model.b.w * x, "b"),
    }

    def count(_, model, ctx):
        model.updates[...] += 1

    data, methods = np.array([2.0, np.nan], "f"), {"after_update": count}
    trainer = phased(phases, Pair, data, "jit", 1, batch_size=1, steps=2, methods=methods)
    with pytest.raises(RunError, match="Step 2: the loss in phase 'b' and the gradient of b/w"):
        trainer.fit()
    assert_same(trainer.state.params, {"a": {"w": -1}, "b": {"w": -2}})
    assert trainer.state.variables["updates"] == 1


def test_phases_draw_their_own_numbers():
    def noisy(name):
        return lambda model, x, ctx: getattr(model, name).w * ctx.rngs.normal(x.shape)

    trainer = phased({n: Phase(noisy(n), n) for n in "ab"}, Pair, np.ones(4), "jit", 1)
    trainer.fit()
    assert trainer.state.params["a"]["w"] != trainer.state.params["b"]["w"]


@pytest.mark.parametrize(
    ("phases", "options", "message"),
    [
        ({"c": Phase(critic_loss, "critik")}, {}, "Phase 'c', trains: 'critik' matches no"),
        ({"c": Phase(critic_loss, "critic")}, {"freeze": "critic"}, "nothing to train"),
        ({"c": Phase(critic_loss, "*")}, {"methods": {"loss": critic_loss}}, "both make_phases"),
        ({"c/d": Phase(critic_loss, "*")}, {}, "is no name"),
        ({"c": critic_loss}, {}, "must be a meshfit.Phase"),
        ({}, {}, "Return a dict"),
        ({"c": Phase(critic_loss, "*")}, {"remat": "Block"}, "no module of class 'Block'"),
    ],
)
def test_mistakes_are_named(phases, options, message):
    with pytest.raises(UsageError, match=message):
        phased(phases, **options).fit()
