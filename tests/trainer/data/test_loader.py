import jax
import numpy as np
from support import configure

from meshfit.data.loader import Loader
from meshfit.data.shards import Shards
from meshfit.data.splits import Splits
from meshfit.strategies import Strategy


def test_a_host_pads_with_rows_that_it_reads_anyway():
    class SecondHost(Shards):
        def local(self):
            return [1]

        def place(self, block):
            return block

    config = configure()
    shards = SecondHost(Strategy(jax.devices()[:2], config.strategy), batch_size=7)
    loader = Loader(*Splits.unnamed(np.arange(14), set()), shards, config, training=True)
    blocks = [block.ravel().tolist() for block, _ in loader.training_blocks(2, 1)]
    assert blocks == [[4, 5, 6, 4], [11, 12, 13, 11]]
