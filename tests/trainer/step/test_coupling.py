import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import MLP, configure, make, regression

COUPLED = {
    "contrastive": lambda y, b: jax.nn.logsumexp(y @ b["y"].T, -1),
    "centred": lambda y, b: (y - y.mean(0)) ** 2,
    "covariance": lambda y, b: y @ (y.T @ y),
    "neighbours": lambda y, b: y * jnp.roll(y, 1, 0),
    "ranks": lambda y, b: jnp.sort(y, 0),
    "normalised by a count": lambda y, b: y / (b["y"] > 0).sum(),
}
SEPARATE = {
    "indexed by row": lambda y, b: y[jnp.arange(len(y)), b["y"].argmax(-1)],
    "flattened": lambda y, b: jax.nn.softmax(y.reshape(-1, 4)).reshape(len(y), -1),
    "two views": lambda y, b: jnp.subtract(*jnp.split(jnp.concatenate([y, 2 * y]), 2)),
    "a metric that couples": lambda y, b: {"loss": y, "spread": y.std(0).mean()},
    "one size only": lambda y, b: y + np.ones((32, 8)) if len(y) > 32 else y,
}


def hazards(loss, strategy="pmap", **changes):
    def model(rngs):
        return nnx.Sequential(MLP(rngs), nnx.BatchNorm(8, rngs=rngs))

    config = configure(strategy, 4, **changes)
    trainer = make(config, model, regression(), lambda m, b, c: loss(m(b["x"]), b))
    return trainer, trainer._engine.build.hazards(trainer._engine.example())


@pytest.mark.parametrize("name", [*COUPLED, *SEPARATE])
def test_a_loss_that_couples_examples_is_told_from_one_that_does_not(name):
    _, found = hazards((COUPLED | SEPARATE)[name])
    assert [text[:25] for text in found] == (
        ["The loss couples examples"] if name in COUPLED else []
    )


def test_fit_warns_only_where_the_layout_matters():
    assert hazards(COUPLED["centred"], "fsdp")[1] == []
    with pytest.warns(UserWarning, match="couples examples.*ctx.gather"):
        hazards(COUPLED["centred"], "jit", microbatches=2)[0].fit()
