"""Stored runs whose optimizer saw a stack as one array go on as plain Optax would, by layer."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import stored_runs
from support import ROOT, assert_close, stored_state

import meshfit

BATCH = jax.tree.map(np.float32, stored_runs.rows(4))
PLAIN = {
    "stack_lamb": optax.lamb(0.05),
    "stack_muon": optax.contrib.muon(0.05),
    "stack_adafactor": optax.adafactor(0.05, min_dim_size_to_factor=2),
}


def loss(params):
    x = BATCH["x"]
    for up, down in ((layer["up"], layer["down"]) for layer in unstacked(params)):
        x = x + jnp.tanh(x @ up["kernel"] + up["bias"]) @ down["kernel"] + down["bias"]
    return ((x - BATCH["y"]) ** 2).mean()


def unstacked(tree):
    return [jax.tree.map(lambda x, i=i: x[i], tree) for i in range(3)]


@pytest.mark.parametrize(
    ("name", "restarted"),
    [("stack_lamb", ()), ("stack_muon", ("bias", "kernel")), ("stack_adafactor", ("bias",))],
)
def test_only_the_wrong_moments_restart_and_the_start_names_them(name, restarted, tmp_path, capsys):
    run = shutil.copytree(ROOT / "tests/fixtures/release-3d3b5d3" / name, tmp_path / name)
    stored, optimizer = stored_state(run), PLAIN[name]
    config = meshfit.load_config(run)
    config.steps += 1
    with (trainer := stored_runs.Stacked(config)).training() as loop:
        loop.train_on(BATCH)
    said = "".join(capsys.readouterr())
    paths = [f"{layer}/{kind}" for layer in ("down", "up") for kind in restarted]
    assert (f"moments restart for {', '.join(paths)}." in said) == bool(restarted)

    @jax.jit
    def updated(weights, grad, moments):
        first, *rest = optimizer.init(weights)
        state = (first._replace(count=3, **moments), *rest) if moments else optimizer.init(weights)
        return weights + optimizer.update(grad, state, weights)[0]

    def expected(path, weights, grads):
        layer, kind = (key.key for key in path)
        old = {} if kind in restarted else stored["opt_state"]["1"]["0"]
        own = {key: old[key][layer][kind] for key in ("mu", "nu", "v_row", "v_col") if key in old}
        return np.stack([updated(*each) for each in unstacked((weights, grads, own))])

    grads = jax.jit(jax.grad(loss))(stored["params"])
    assert_close(trainer.state.params, jax.tree.map_with_path(expected, stored["params"], grads))
