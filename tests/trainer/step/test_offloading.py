import re

import jax
import numpy as np
import optax
import pytest
from flax import linen as nn
from support import MLP, assert_close, assert_same, lowered, mlp, plain_mlp, regression, trained

import meshfit
from meshfit import UsageError

BOTH = {"offload": ("activations", "optimizer"), "remat": "MLP"}


def kinds(tree):
    """Of all but the counters and rates."""
    arrays = (x for x in jax.tree.leaves(tree) if x.ndim and x.dtype.kind == "f")
    return {x.sharding.memory_kind for x in arrays}


@pytest.mark.slow
@pytest.mark.newer_jax
def test_it_learns_the_same_and_resumes_to_and_from_a_run_without_it(tmp_path, capsys):
    optimizer = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.1, momentum=0.9))
    for steps, changes in [(2, BOTH), (4, {}), (6, BOTH)]:
        trainer = trained(
            "fsdp", 2, steps=steps, workdir=tmp_path, optimizer__clip_norm=0.1, **changes
        )
        assert kinds(trainer.state.opt_state) == {"pinned_host" if changes else "device"}
        assert ("on a CPU that saves nothing" in "".join(capsys.readouterr())) == bool(changes)
    assert kinds(trainer.state.params) == {"device"}
    assert_close(trainer.state.params, plain_mlp(6, optimizer=optimizer))


@pytest.mark.parametrize("form", ["cpu", "gpu"], indirect=True)
def test_a_skipped_step_leaves_the_state_on_the_host_as_it_was(form):
    data = regression()
    data["x"][16] = np.nan
    trainer = trained("zero1", 2, data=data, steps=1, skip_nonfinite=1, offload="optimizer")
    before = jax.tree.map(np.array, (trainer.state.params, trainer.state.opt_state))
    trainer.config.steps = 2
    with pytest.warns(UserWarning, match="[Ss]kipp"):
        trainer.fit()
    assert_same((trainer.state.params, trainer.state.opt_state), before)
    assert_close(before[0], plain_mlp(1))


@pytest.mark.slow
def test_phases_averages_and_an_optimizer_that_evaluates_its_own_state():
    def error(model, batch, ctx):
        return (model(batch["x"]) - batch["y"]) ** 2

    class Phased(meshfit.Trainer):
        def make_model(self, rngs):
            return MLP(rngs)

        def make_data(self):
            return {"train": regression()}

        def make_phases(self):
            free = optax.contrib.schedule_free_sgd(0.1)
            return {
                "up": meshfit.Phase(error, "up", free, every=2),
                "down": meshfit.Phase(error, "down"),
            }

    near, far = (Phased(mlp("fsdp", 2, offload=offload).config) for offload in ((), "optimizer"))
    near.fit(), far.fit()
    assert_close(jax.device_get(far.state), jax.device_get(near.state))
    assert far.evaluate("train") == pytest.approx(near.evaluate("train"))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(8)(nn.tanh(nn.Dense(32)(x)))


@pytest.mark.parametrize("is_linen", [False, True])
def test_a_blocks_input_is_what_goes_to_the_host(is_linen):
    def linen(rngs):
        return meshfit.from_linen(Block(), np.zeros((1, 16), "f"), rngs=rngs)

    model, block = (linen, Block) if is_linen else (MLP, MLP)
    trainer = mlp(
        devices=1, model=model, remat=block, remat_policy="matmuls", offload="activations"
    )
    engine = trainer._engine
    block = {
        name: jax.ShapeDtypeStruct((1, *x.shape), x.dtype) for name, x in regression(16).items()
    }
    text = str(jax.make_jaxpr(engine.program.step(engine.example()))(engine.program.layout, block))
    assert set(re.findall(r"f32<host>\[[\d,]*\]", text)) == {"f32<host>[16,16]"}


@pytest.mark.parametrize(
    "strategy, offload, message",
    [
        ("jit", "activations", "remat names none"),
        ("pmap", "optimizer", "not supported by Pmap"),
        ("jit", "weights", "one of 'activations', 'optimizer'"),
    ],
)
def test_what_cannot_be_offloaded_is_refused(strategy, offload, message):
    with pytest.raises(UsageError, match=message):
        lowered(mlp(strategy, offload=offload))
