import pytest
from flax import nnx

from meshfit.model.linear_layers import linear_layers


@pytest.mark.parametrize("name", ["head", "unembed"])
def test_a_kernel_that_anything_else_holds_is_left_out(name):
    rngs, model = nnx.Rngs(0), nnx.Module()
    model.tokens, tied = nnx.Embed(8, 8, rngs=rngs), nnx.Linear(8, 8, rngs=rngs)
    tied.kernel = model.tokens.embedding
    setattr(model, name, tied)
    model.listed = nnx.Linear(8, 8, rngs=rngs)
    model.kernels = nnx.data([model.listed.kernel])
    # A layer that is shared as a whole is still its kernel's only holder.
    model.first = model.second = nnx.Linear(8, 8, rngs=rngs)
    assert list(linear_layers(model)) == ["first"]
