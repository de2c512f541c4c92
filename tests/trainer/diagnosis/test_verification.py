import itertools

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


def test_a_loss_that_mixes_rows_and_writes_a_maximum_agrees():
    class Peak(MLP):
        def __init__(self, rngs):
            super().__init__(rngs)
            self.peak = nnx.Variable(0.0)

    def loss(model, batch, ctx):
        model.peak[...] = jnp.maximum(model.peak[...], batch["x"].max())
        logits = jax.nn.log_softmax(model(batch["x"]) @ batch["y"].T)
        return {"loss": -jnp.diagonal(logits), "auroc": meshfit.metrics.auroc(logits, logits > -3)}

    result = meshfit.verify(make(configure("pmap", 4, batch_size=13), Peak, regression(), loss))
    assert result.ok and verdicts(result) == {} and "2 microbatches" in str(result)


def test_a_metric_that_differs_fails_it():
    traces = itertools.count()

    def loss(model, batch, ctx):
        return {"loss": squared_error(model, batch, ctx), "unsteady": next(traces)}

    result = meshfit.verify(make(configure(devices=2), MLP, regression(), loss))
    assert not result and "The metrics differ" in str(result)
    assert {c.metrics.array for c in result.comparisons} == {"unsteady"}


def test_batch_statistics_are_per_microbatch():
    def model(rngs):
        return nnx.Sequential(nnx.Linear(16, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs))

    result = meshfit.verify(mlp(devices=4, model=model))
    assert result.ok and verdicts(result) == {"jit on 4, 2 microbatches": "per microbatch"}


def test_a_strategy_without_its_sum_is_blamed():
    result = meshfit.verify(mlp("plugins:NoSum", 4))
    assert not result.ok and verdicts(result)["plugins:NoSum on 4"] == "DIFFERENT"
    assert "sum must add up" in str(result)
