"""`jax.debug.print` in an ordinary run."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import Weight, configure, make, regression

import meshfit


class Talking(nnx.Module):
    def __init__(self, rngs, ordered):
        self.linear, self.norm = nnx.Linear(16, 16, rngs=rngs), nnx.BatchNorm(16, rngs=rngs)
        self.ordered = ordered

    def __call__(self, x):
        x = jnp.tanh(self.norm(self.linear(x)))
        jax.debug.print("rows {}", jnp.isfinite(x[:, 0]).sum(), ordered=self.ordered)
        return x


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("form", "layout"),
    [
        ("cpu", {"strategy": "pmap", "devices": 4}),
        ("cpu", {"strategy": "fsdp", "devices": 2, "microbatches": 2, "remat": ("Talking",)}),
        ("gpu", {"strategy": "jit", "devices": 1, "remat": ("Stack",)}),
    ],
    indirect=["form"],
)
def test_it_prints_once_a_step_for_the_whole_batch(form, layout, capsys):
    def model(rngs):
        ordered = layout["devices"] == 1
        return meshfit.layers.Stack(lambda rngs: Talking(rngs, ordered), 2, rngs=rngs)

    def loss(model, batch, ctx):
        error = jnp.mean((model(batch["x"]) - batch["x"]) ** 2)
        jax.debug.print("error {} {}", ctx.step, error)
        return error

    config = configure(**layout, batch_size=16, steps=5, log_every=1 if form == "cpu" else 100)
    trainer = make(config, model, regression(), loss)
    trainer.fit([meshfit.Callback()])
    jax.effects_barrier()
    printed = capsys.readouterr().out
    assert re.findall(r"(?m)^rows (\d+)", printed) == ["16"] * 10
    errors = [float(x) for _, x in sorted(re.findall(r"(?m)^error (\d) (\S+)", printed))]
    expected = errors if form == "cpu" else [sum(errors) / 5]
    assert len(errors) == 5
    assert [line["loss"] for line in trainer.history] == pytest.approx(expected, 1e-5)


def test_no_step_prints_after_a_bad_one(capsys):
    def loss(model, batch, ctx):
        jax.debug.print("seen {}", batch["x"][0])
        return model.w * batch["x"]

    data = {"x": np.float32([1, np.nan, 3, 4, 5])}
    with pytest.raises(meshfit.RunError):
        make(configure("jit", 1, batch_size=1, steps=5), lambda _: Weight(), data, loss).fit()
    jax.effects_barrier()
    # The replay takes the bad step again.
    assert re.findall(r"(?m)^seen (.*)", capsys.readouterr().out) == ["1.0", "nan", "nan"]
