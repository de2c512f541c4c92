import tracemalloc

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from meshfit.data.order import Order, shuffled


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(length=st.integers(1, 3000), seed=st.integers(0, 2**32 - 1), epoch=st.integers(0, 10**6))
def test_each_epoch_is_a_permutation(length, seed, epoch):
    indices = Order(length, seed, True)[np.arange(length) + epoch * length]
    assert sorted(indices) == list(range(length))


def test_every_example_is_as_likely_at_every_place():
    epochs = shuffled(np.arange(10 * 5000), 10, 0).reshape(5000, 10)
    counts = np.array([np.bincount(column) for column in epochs.T])
    assert np.abs(counts - 500).max() < 4.5 * 21.2  # The binomial's standard deviation.


def test_neighbours_are_unrelated_and_seeds_differ():
    a, b = (shuffled(np.arange(10**4), 10**4, seed) for seed in (0, 1))
    assert max(abs(np.corrcoef(a[:-1], a[1:])[0, 1]), abs(np.corrcoef(a, b)[0, 1])) < 0.04


def test_a_billion_examples_take_constant_memory():
    tracemalloc.start()
    indices = Order(10**9, 0, True)[np.arange(256) + 256 * 10**6]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(indices)) == 256 and indices.max() > 9 * 10**8
    assert peak < 4 * 2**20


def test_the_order_is_the_one_that_stored_runs_were_made_with():
    def mix(x):
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    def index(position):  # Of 103 examples, which take 7 bits, with seed 7.
        golden, (epoch, value) = 0x9E3779B97F4A7C15, divmod(position, 103)
        key = mix((mix(7 + golden) + epoch * golden) % 2**64)
        while True:
            for turn, (high, low) in enumerate([(3, 4), (4, 3)] * 3, start=1):
                left, right = divmod(value, 2**low)
                value = (
                    right << high | (left ^ mix((key + turn * golden) % 2**64 ^ right)) % 2**high
                )
            if value < 103:
                return value

    assert shuffled(np.arange(300), 103, 7).tolist() == [index(p) for p in range(300)]
