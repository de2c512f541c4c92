import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import (
    MLP,
    Weight,
    assert_close,
    configure,
    logged,
    make,
    mlp,
    plain_mlp,
    regression,
    saved_steps,
    stored_state,
    trained,
    w,
    zero_weight,
)

import meshfit
from meshfit.planning.compiling import lower_step


def poisoned(*steps):
    data = regression(16 * 12)
    data["x"][[16 * (step - 1) + 3 for step in steps], 0] = np.nan
    return data


@pytest.mark.parametrize("steps_per_call", [None, 1])
def test_a_nan_stops_the_run_at_its_step(strategy, steps_per_call, tmp_path):
    trainer = mlp(
        strategy,
        data=poisoned(6),
        steps=12,
        steps_per_call=steps_per_call,
        workdir=tmp_path,
        checkpoint__every=4,
    )
    for _ in range(2):
        with pytest.raises(
            meshfit.RunError, match="Step 6: the loss and the gradient of down/bias"
        ):
            trainer.fit()
    # Steps 7 and 8 were sound and in flight, but held back.
    assert trainer.step == trainer.state.step == 5
    assert_close(trainer.state.params, plain_mlp(5, data=poisoned(6)))
    assert saved_steps(tmp_path) == [4, 5]
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(stored_state(tmp_path)))


def test_a_stated_number_of_steps_may_be_skipped_across_resumes(form, tmp_path):
    options = {"data": poisoned(2, 4, 9), "skip_nonfinite": 2, "workdir": tmp_path}
    with pytest.warns(UserWarning, match="so the step was skipped") as caught:
        trainer = trained(steps=5, **options)
    assert [str(x.message)[:6] for x in caught if "skipped" in str(x.message)] == [
        "Step 2",
        "Step 4",
    ]
    sound = np.arange(80).reshape(5, 16)[[0, 2, 4]].ravel()
    assert_close(
        trainer.state.params, plain_mlp(3, data={k: v[sound] for k, v in poisoned(2).items()})
    )
    assert np.isfinite(logged(tmp_path)[0]["loss"])
    with pytest.raises(meshfit.RunError, match="Step 9"):
        trained(steps=12, **options)


def test_a_bad_gradient_of_a_finite_loss_is_named():
    trainer = make(configure(), zero_weight, np.ones(32), lambda m, b, c: jnp.sqrt(m.w * b))
    with pytest.raises(meshfit.RunError, match="Step 1: the gradient of w became"):
        trainer.fit()
    assert w(trainer) == 0


def test_weights_that_the_optimizer_made_infinite_are_not_saved(tmp_path):
    trainer = mlp(methods={"make_optimizer": lambda: optax.sgd(np.inf)}, steps=1, workdir=tmp_path)
    with pytest.raises(meshfit.RunError, match="not saved"):
        trainer.fit()
    assert saved_steps(tmp_path) == []


def test_the_guard_holds_no_second_copy_of_the_state():
    adam = {"optimizer__name": "adam", "optimizer__options": {}}
    trainer = mlp(devices=1, batch_size=1, model=lambda rngs: MLP(rngs, 2**15), **adam)
    engine = trainer._engine
    for steps_per_call in (1, 8):
        usage = (
            lower_step(engine.program, engine.example(), steps_per_call).compile().memory_analysis()
        )
        # A third is the gradients, and on CPU another third their transposes.
        assert usage.temp_size_in_bytes < 0.7 * usage.argument_size_in_bytes


def test_running_out_of_memory_names_the_keys_to_change():
    def loss(model, batch, ctx):
        return model.w * jnp.sort(batch[:, None, None] * jnp.ones((2**22, 2**20))).sum((1, 2))

    with pytest.raises(meshfit.RunError, match=r"Out of memory.*microbatches.*remat.*fsdp"):
        make(configure(devices=1), zero_weight, np.ones(32), loss).fit()


def test_a_bad_loss_with_a_finite_gradient_stops_the_run():
    trainer = make(configure(devices=1), zero_weight, np.full(32, np.inf), lambda m, b, c: m.w + b)
    with pytest.raises(meshfit.RunError, match="Step 1: the loss became"):
        trainer.fit()
    assert w(trainer) == 0


def test_a_nan_in_a_variable_stops_the_run_but_infinity_does_not():
    def model(rngs):
        return nnx.Dict(weight=Weight(), least=nnx.Variable(0.0))

    def loss(model, batch, ctx):
        model.least[...] = jnp.array([jnp.inf, jnp.nan])[ctx.step]
        return model.weight.w * batch

    with pytest.raises(meshfit.RunError, match="Step 2: least became"):
        make(configure(devices=1, steps=2), model, np.ones(32), loss).fit()


def test_one_of_many_like_arrays_is_named_and_counts_in_the_norm():
    def model(rngs):
        return nnx.List(Weight(np.ones(3 if i % 9 else 2, "f")) for i in range(20))

    def loss(model, batch, ctx):
        bad = jnp.sqrt(model[7].w[0] - ctx.step) - jnp.sqrt(model[7].w[0])  # 0 in the first step.
        return batch * sum(i * each.w[...].sum() for i, each in enumerate(model)) + bad

    config = configure(devices=1, steps_per_call=1, optimizer__learning_rate=0.0)
    trainer = make(config, model, np.ones(32), loss)
    trainer.fit()
    norm = np.sqrt(sum(i**2 * (3 if i % 9 else 2) for i in range(20)))
    assert trainer.history[0]["grad_norm"] == pytest.approx(norm)
    trainer.config.steps = 2
    with pytest.raises(meshfit.RunError, match="Step 2: the gradient of 7/w became"):
        trainer.fit()
