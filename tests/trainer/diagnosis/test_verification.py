import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from support import MLP, configure, make, mlp, regression, squared_error

import meshfit

# Each compiles the step in six ways.
pytestmark = [pytest.mark.slow, pytest.mark.newer_jax]


def verdicts(result):
    return {c.name: c.verdict for c in result.comparisons if c.verdict not in ("same", "rounding")}


def test_a_sound_trainer_passes_and_nothing_is_written(tmp_path):
    result = meshfit.verify(mlp(devices=4, workdir=tmp_path / "run", batch_size=13))
    assert result.ok and verdicts(result) == {} and len(result.comparisons) == 5
    assert max(c.gradients.size for c in result.comparisons) < 1e-6
    assert not list(tmp_path.iterdir())


def noisy(rngs):
    return MLP(rngs, dropout=0.5)


def test_independent_draws_are_told_from_a_disagreement():
    result = meshfit.verify(mlp(devices=4, model=noisy, precision="bfloat16"))
    assert result.ok
    assert verdicts(result) == dict.fromkeys(
        ["pmap on 4", "jit on 4, 2 microbatches"], "random draws"
    )


def test_a_coupled_loss_is_found_even_behind_dropout():
    def loss(model, batch, ctx):
        return -jnp.diagonal(jax.nn.log_softmax(model(batch["x"]) @ batch["y"].T))

    result = meshfit.verify(make(configure(devices=4), noisy, regression(), loss))
    assert verdicts(result) == dict.fromkeys(["pmap on 4", "jit on 4, 2 microbatches"], "DIFFERENT")
    assert not result and "Use ctx.gather" in str(result) and "/kernel" in str(result)


def test_a_gathered_loss_passes():
    def loss(model, batch, ctx):
        return jax.nn.logsumexp(model(batch["x"]) @ ctx.gather(batch["y"]).T, -1)

    result = meshfit.verify(make(configure(devices=4), MLP, regression(), loss))
    assert result.ok and verdicts(result) == {} and "2 microbatches" in str(result)


def test_batch_statistics_are_per_microbatch():
    def model(rngs):
        return nnx.Sequential(nnx.Linear(16, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs))

    result = meshfit.verify(mlp(devices=4, model=model))
    assert result.ok and verdicts(result) == {"jit on 4, 2 microbatches": "per microbatch"}


def test_state_that_depends_on_a_devices_rows_is_named():
    class Peak(MLP):
        def __init__(self, rngs):
            super().__init__(rngs)
            self.peak = nnx.Variable(0.0)

    def loss(model, batch, ctx):
        model.peak[...] = jnp.maximum(model.peak[...], batch["x"].max())
        return squared_error(model, batch, ctx)

    result = meshfit.verify(make(configure(devices=4), Peak, regression(), loss))
    assert verdicts(result) == {"pmap on 4": "DIFFERENT"}
    assert result.comparisons[1].state.array == "peak"


def test_a_strategy_without_its_sum_is_blamed():
    result = meshfit.verify(mlp("plugins:NoSum", 4))
    assert not result.ok and verdicts(result)["plugins:NoSum on 4"] == "DIFFERENT"
    assert "sum must add up" in str(result)


def test_a_term_that_the_user_averaged_is_warned_of_and_named():
    def loss(model, batch, ctx):
        return meshfit.Mean(model(batch["x"]) ** 2) + squared_error(model, batch, ctx).mean()

    trainer = make(configure(devices=4, batch_size=13), MLP, regression(), loss)
    result = meshfit.verify(trainer)
    assert not result.ok and "as by .mean()" in str(result)
    with pytest.warns(UserWarning, match="scalar that is computed from the batch"):
        trainer.fit()


def test_a_penalty_on_the_weights_draws_no_warning(recwarn):
    def loss(model, batch, ctx):
        errors = nnx.remat(squared_error)(model, batch, None)
        return meshfit.Mean(errors) * jnp.minimum(ctx.step, 1) + (model.up.kernel[...] ** 2).sum()

    make(configure(devices=4), MLP, regression(), loss).fit()
    assert not [w for w in recwarn if "scalar" in str(w.message)]
