import numpy as np
import pytest
from flax import nnx
from support import assert_close, configure, make

import meshfit


@pytest.mark.parametrize("name", ["head", "unembed"])
def test_a_tied_kernel_is_neither_quantised_nor_merged_with_its_adapter(name, tmp_path):
    def model(rngs):
        made = nnx.Dict(tokens=nnx.Embed(8, 8, rngs=rngs), inner=nnx.Linear(8, 8, rngs=rngs))
        made[name] = nnx.Linear(8, 8, rngs=rngs)
        made[name].kernel = made.tokens.embedding
        return made

    def loss(model, batch, ctx):
        return model[name](model.inner(model.tokens(batch))) ** 2

    config = configure("jit", 1, steps=1, steps_per_call=1, lora__rank=2, quantize="nf4")
    trainer = make(config, model, np.arange(16) % 8, loss)
    trainer.fit()
    assert_close(
        trainer.model.tokens.embedding[...], model(nnx.Rngs(0)).tokens.embedding[...], 1e-6
    )
    with pytest.raises(meshfit.UsageError, match=f"kernel of {name} is tied"):
        trainer.export(tmp_path / "out", "hub")
