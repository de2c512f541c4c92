"""`optimizer.groups`, and where a decay begins and ends."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import assert_close, configure, logged, lowered, make, mlp, plain_mlp, trained

from meshfit import Phase, UsageError

ADAM = {"optimizer__name": "adam", "optimizer__options": {}, "optimizer__learning_rate": 0.01}


def test_each_group_trains_as_under_an_optimizer_of_its_own(strategy, tmp_path):
    groups = (
        ("up/bias", {"learning_rate_scale": 3}),
        ("up", {"start": 2, "learning_rate_scale": 0.5, "weight_decay": 1.0}),
    )
    options = {"optimizer__groups": groups, "optimizer__weight_decay": 0.1, **ADAM}
    trainer = trained(strategy, 4, steps=5, log_every=1, workdir=tmp_path, **options)

    def label(path, _):
        return "/".join(key.key for key in path[:2])

    late = optax.conditionally_mask(optax.adamw(0.005, weight_decay=1.0), lambda step: step >= 2)
    own = {"up/bias": optax.adam(0.03), "up/kernel": late, "down/bias": optax.adam(0.01)}
    own["down/kernel"] = optax.adamw(0.01, weight_decay=0.1)
    reference = optax.partition(own, lambda params: jax.tree.map_with_path(label, params))
    assert_close(jax.device_get(trainer.state.params), plain_mlp(5, optimizer=reference))
    lines = logged(tmp_path)
    assert [x["learning_rate/up"] for x in lines] == pytest.approx([0, 0, 0.005, 0.005, 0.005])
    assert lines[0]["learning_rate/up/bias"] == pytest.approx(0.03)


def test_groups_can_change_on_a_resume(tmp_path):
    before = jax.device_get(trained("jit", 1, steps=2, workdir=tmp_path, **ADAM).state.params)
    groups = (("up", {"learning_rate_scale": 0}),)
    after = trained("jit", 1, steps=4, workdir=tmp_path, optimizer__groups=groups, **ADAM).state
    assert_close(after.params["up"], before["up"], 0)
    assert np.abs(after.params["down"]["kernel"] - before["down"]["kernel"]).max() > 0.01


@pytest.mark.parametrize(("strategy", "every"), [("pmap", None), ("zero1", 2)])
def test_each_parameter_keeps_its_own_clock_however_the_groups_change(strategy, every, tmp_path):
    """The gradient is always 1, so Adam moves by its rate in each update if its clock is right."""

    def loss(model, batch, ctx):
        return batch + sum(model[name][...] for name in "abc")

    def model(rngs):
        return nnx.Dict({name: nnx.Param(jnp.zeros(())) for name in "abc"})

    stages = {
        20: (("b", {"start": 999}), ("c", {"start": 10})),
        30: (),  # b thaws, and c's group is dropped.
        44: (("a", {"start": 40}), ("[bc]", {"learning_rate_scale": 2})),  # a pauses.
    }
    for steps, groups in stages.items():
        config = configure(strategy, 2, steps=steps, workdir=tmp_path, **ADAM)
        config.optimizer.groups = groups
        phases = every and {"only": Phase(loss, "*", every=every)}
        trainer = make(config, model, np.zeros(32), loss, make_phases=lambda phases=phases: phases)
        if every:
            del type(trainer).loss
        trainer.fit()
    moves = {"a": 30 + 4, "b": 10 + 2 * 14, "c": 20 + 2 * 14}
    assert_close(trainer.state.params, {n: -0.01 * x / (every or 1) for n, x in moves.items()})


def test_a_start_for_each_layer_costs_about_what_a_rate_for_each_does():
    def size(option):
        def model(rngs):
            return nnx.Sequential(*(nnx.Linear(16, 16, rngs=rngs) for _ in range(12)))

        groups = tuple((f"layers/{i}", {option: i + 2}) for i in range(12))
        config = configure("jit", 1, optimizer__groups=groups, **ADAM)
        trainer = make(config, model, np.zeros((32, 16)), lambda model, x, ctx: model(x))
        return lowered(trainer).as_text().count("\n")

    assert size("start") < 1.6 * size("learning_rate_scale")


@pytest.mark.parametrize(
    ("schedule", "decay"),
    [("linear", [1, 0.8, 0.6, 0.4]), ("cosine", 0.6 + 0.4 * np.cos(np.arange(4) * np.pi / 4))],
)
def test_warm_up_then_the_peak_then_a_decay(schedule, decay, tmp_path):
    keys = {"schedule": schedule, "warmup_steps": 2, "decay_steps": 4, "final_scale": 0.2}
    options = {f"optimizer__{key}": value for key, value in keys.items()}
    trained("jit", 1, steps=8, log_every=1, workdir=tmp_path, **options)
    rates = [10 * line["learning_rate"] for line in logged(tmp_path)]
    assert rates == pytest.approx([0, 0.5, 1, 1, *decay])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": (("upp", {}),)}, "optimizer.groups: 'upp' matches no parameter"),
        ({"groups": (("up", {"lr": 1}),)}, "options from learning_rate_scale"),
        ({"groups": ("up", {})}, "a pair such as"),
        (
            {"groups": (("up", {"start": 1}),), "name": "prodigy", "options": {}},
            "start 'prodigy' late",
        ),
        ({"groups": (("up", {}), ("up/bias", {"start": 1}))}, "'up/bias' has no effect"),
        ({"name": "rprop", "options": {}, "warmup_steps": 2}, "takes no schedule"),
        ({"decay_steps": 3}, "needs a decay"),
        ({"final_scale": 2, "schedule": "linear"}, "from 0 to 1"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(UsageError, match=message):
        mlp(**{f"optimizer__{key}": value for key, value in options.items()}).fit()
