"""What meshfit does around a module's call must not change what the call means."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from support import MLP, Weight, assert_close, configure, fit, make, mlp, regression

import meshfit

X = np.random.default_rng(0).normal(size=(8, 3, 2)).astype("f") + np.arange(8)[:, None, None]
KEEP = (np.arange(3) < np.array([3, 3, 3, 3, 1, 1, 0, 0])[:, None])[..., None]


class MaskedLinen(nn.Module):
    @nn.compact
    def __call__(self, x, keep):
        return nn.BatchNorm(momentum=0.0)(x, mask=keep)


def norm(**options):
    return lambda rngs: nnx.BatchNorm(2, momentum=0.0, rngs=rngs, **options)


def per_example(model, x, keep):
    axes = nnx.StateAxes({...: None})
    return nnx.vmap(lambda m, row: m(row), in_axes=(axes, 0), axis_name="rows")(model, x)


NORMS = {
    "masked": (norm(), lambda m, x, keep: m(x, mask=keep), KEEP),
    "masked, time first": (
        norm(use_fast_variance=False),
        lambda m, x, keep: m(x=x.swapaxes(0, 1), mask=keep.swapaxes(0, 1)).swapaxes(0, 1),
        KEEP,
    ),
    "masked, in Linen": (
        lambda rngs: meshfit.from_linen(MaskedLinen(), X, KEEP, rngs=rngs),
        lambda m, x, keep: m(x, keep),
        KEEP,
    ),
    "under the user's vmap": (norm(axis_name="rows"), per_example, True),
    "with old groups": (
        norm(axis_name="old", axis_index_groups=[[0], [1]]),
        lambda m, x, _: m(x),
        True,
    ),
}


@pytest.mark.parametrize("name", NORMS)
def test_batch_norm_under_pmap_sees_the_whole_batch(name):
    model, call, where = NORMS[name]
    trainer = fit(
        configure("pmap", 4, batch_size=8),
        model,
        {"x": X, "keep": KEEP},
        lambda m, b, c: call(m, b["x"], b["keep"]) * b["x"],
    )
    mean, variance = (f(X, (0, 1), where=where) for f in (np.mean, np.var))
    scale = 1 - ((X - mean) / np.sqrt(variance + 1e-5) * X).mean((0, 1)) / 2
    assert_close(jax.tree.leaves(trainer.state.variables), [mean, variance], 2e-5)
    assert_close(jax.tree.leaves(trainer.state.params)[1], scale)


def test_a_module_keeps_its_type_and_its_class_is_left_as_it_was():
    class Twice(nnx.Linear):
        def __call__(self, x):
            return 2 * super().__call__(x)

    class Heir(Twice):
        pass

    def loss(model, batch, ctx):
        assert [type(layer) for layer in model.layers] == [nnx.Linear, Twice, Heir]
        return model(batch)

    def model(rngs):
        ones = {"kernel_init": nnx.initializers.ones, "rngs": rngs}
        return nnx.Sequential(*(cls(2, 2, **ones) for cls in (nnx.Linear, Twice, Heir)))

    before = nnx.Linear.__call__, jax.lax.with_sharding_constraint.__code__
    trainer = make(configure("fsdp", 2, precision="bfloat16"), model, np.ones((32, 2)), loss)
    assert trainer.evaluate("train")["loss"] == 2 * 4 * 4
    assert (nnx.Linear.__call__, jax.lax.with_sharding_constraint.__code__) == before
    assert "__call__" not in vars(Heir)


def test_a_function_that_the_user_jitted_follows_each_trainers_precision():
    call, x = nnx.jit(lambda model, x: model(x)), np.full((32, 1), 1.001)

    def model(rngs):
        return nnx.Linear(1, 1, kernel_init=nnx.initializers.ones, rngs=rngs)

    for precision, expected in [("float32", 1.001), ("bfloat16", 1), ("float32", 1.001)]:
        trainer = make(
            configure(devices=1, precision=precision), model, x, lambda m, b, c: call(m, b)
        )
        assert trainer.evaluate("train")["loss"] == pytest.approx(expected, 1e-6)


def test_a_constraint_reaches_the_compiler_under_any_name():
    seen, constrain = [], jax.lax.with_sharding_constraint

    def loss(model, batch, ctx):
        x = constrain(batch, jax.P(None, "data"))
        jax.debug.inspect_array_sharding(x, callback=seen.append)
        return model.w * x

    fit(configure(devices=4), lambda _: Weight(), np.ones((32, 8)), loss)
    assert seen[-1].shard_shape((32, 8)) == (32, 2)


def test_eval_mode_keeps_statistics_while_the_weights_train():
    def model(rngs):
        backbone = nnx.Sequential(
            *(nnx.BatchNorm(16, rngs=rngs) for _ in range(2)), nnx.Dropout(1.0, rngs=rngs)
        )
        return nnx.Dict(backbone=backbone)

    config = configure(devices=2, eval_mode=("backbone", "!backbone/layers/1"))
    state = fit(config, model, regression(), lambda m, b, c: m.backbone(b["x"]) * b["x"]).state
    kept, live = state.variables["backbone"]["layers"].values()
    assert (kept["mean"] == 0).all() and (live["mean"] != 0).all()
    assert (state.params["backbone"]["layers"][1]["scale"] != 1).all()
    with pytest.raises(meshfit.UsageError, match="eval_mode: 'trunk' matches no module"):
        mlp(eval_mode="trunk").fit()


def test_bfloat16_that_reaches_little_names_the_layers():
    trainer = mlp(
        devices=1, steps=1, model=lambda r: MLP(r, dtype=jnp.float32), precision="bfloat16"
    )
    with pytest.warns(UserWarning, match="only 0% .* name a dtype: up, down. Leave it as None"):
        trainer.fit()
