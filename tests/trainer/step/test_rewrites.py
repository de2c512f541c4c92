import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import assert_close, configure, fit

from meshfit.model.site import Site
from meshfit.step.rewrites import call_rewritten, rules_for

LAYERS = {
    "linear": lambda r: nnx.Linear(4, 3, precision=("highest", "default"), rngs=r),
    "two axes out": lambda r: nnx.LinearGeneral(4, (2, 3), rngs=r),
    "batched": lambda r: nnx.Einsum("bhwc,hcd->bhwd", (5, 4, 3), rngs=r),
    "strided": lambda r: nnx.Conv(4, 3, (3, 2), strides=(2, 1), rngs=r),
    "grouped": lambda r: nnx.Conv(4, 6, (3, 3), feature_group_count=2, kernel_dilation=2, rngs=r),
    "one dimension": lambda r: nnx.Conv(4, 3, (3,), rngs=r),
    "transposed": lambda r: nnx.ConvTranspose(4, 3, (3, 3), strides=(2, 2), rngs=r),
}


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "remat"])
@pytest.mark.parametrize("name", LAYERS)
def test_gradients_are_those_of_jax(name, wrap):
    graph, params = nnx.split(LAYERS[name](nnx.Rngs(0)))
    x = np.random.default_rng(0).normal(size=(2, 5, 6, 4)).astype(np.float32)
    gradient = jax.grad(wrap(lambda a: jnp.sin(nnx.merge(graph, a[0])(a[1])).mean()))
    rewritten = jax.jit(
        lambda argument: call_rewritten(gradient, argument, rules_for(Site(), for_cpu=True))
    )
    assert_close(rewritten((params, x)), jax.jit(gradient)((params, x)), 1e-6)

    text = rewritten.lower((params, x)).as_text()
    assert all(
        re.match(r"\[b, [\d, ]*f\]x\[[\d, ]*i, o\]", found)
        for found in re.findall(r"dim_numbers = (.*)", text)
    )
    if name == "linear":
        assert "transpose" not in text
        assert "contracting_dims = [0] x [0]" in text


def test_narrow_indices_in_a_batch_that_does_not_divide():
    tokens = np.arange(7, dtype=np.uint16) % 3
    trainer = fit(
        configure("jit", 4, batch_size=7),
        lambda rngs: nnx.Embed(3, 1, embedding_init=nnx.initializers.zeros, rngs=rngs),
        tokens,
        lambda model, batch, ctx: model(batch),
    )
    assert_close(trainer.state.params["embedding"][:, 0], -np.bincount(tokens) / 7)
