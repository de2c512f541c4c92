import warnings

import numpy as np
import pytest
from flax import linen as nn
from support import mlp, regression, squared_error

import meshfit


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.RNN(nn.OptimizedLSTMCell(8))(x.reshape(-1, 2, 8))[:, -1]


def test_mixed_precision_reaches_linens_optimized_lstm_cell():
    def model(rngs):
        return meshfit.from_linen(Recurrent(), np.zeros((1, 16), np.float32), rngs=rngs)

    trainer = mlp(devices=1, model=model, data=regression(16), precision="bfloat16", steps=1)
    expected = squared_error(trainer.model, regression(16), None).mean()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*reaches only")
        trainer.fit()
    assert trainer.history[0]["loss"] == pytest.approx(float(expected), rel=0.02)
