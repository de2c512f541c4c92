import warnings

import numpy as np
from flax import linen as nn
from support import mlp

import meshfit


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, x):
        zeros = nn.initializers.zeros  # Random ones take seconds to compile.
        cell = nn.OptimizedLSTMCell(8, kernel_init=zeros, recurrent_kernel_init=zeros)
        return nn.RNN(cell)(x.reshape(-1, 2, 8))[:, -1]


def test_mixed_precision_reaches_linens_optimized_lstm_cell():
    def model(rngs):
        return meshfit.from_linen(Recurrent(), np.zeros((1, 16), np.float32), rngs=rngs)

    trainer = mlp(devices=1, model=model, precision="bfloat16", steps=1)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*reaches only")
        trainer.fit()
