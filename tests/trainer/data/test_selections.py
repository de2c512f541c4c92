"""`data.take` and `data.mix`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import configure, logged, make, zero_weight

import meshfit
from meshfit import data
from meshfit.data.mixtures import MixedOrder, Mixture


def seen(source):
    def outputs(model, batch, ctx):
        return batch["x"]

    trainer = make(configure("jit", 2), zero_weight, source, None, outputs=outputs)
    return trainer.predict("train").tolist()


@pytest.mark.parametrize("source", [{"x": np.arange(9)}, [{"x": i} for i in range(9)]])
def test_take(source):
    assert seen(data.take(source, 3)) == [0, 1, 2]
    assert seen(data.take(data.take(source, [8, 2, -2]), np.array([2, 0]))) == [7, 8]
    with pytest.raises(meshfit.UsageError, match="index 9 is outside the source's 9"):
        data.take(source, [9])


def test_take_from_a_stream():
    stream = data.from_stream(lambda: ({"x": i} for i in range(99)))
    assert seen(data.take(stream, 3)) == [0, 1, 2]
    with pytest.raises(meshfit.UsageError, match="no indices"):
        data.take(stream, [1])


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(1e-3, 10), min_size=1, max_size=8), st.integers(0, 2**40))
def test_every_stretch_has_each_parts_share(shares, start):
    mixture = data.mix({f"p{i}": (np.zeros(5), share) for i, share in enumerate(shares)}).raw
    parts = MixedOrder(mixture, 0, True)[np.arange(start, start + 2000)] // 5
    for part, share in enumerate(shares):
        surplus = np.cumsum((parts == part) - share / sum(shares))
        assert np.ptp(surplus) <= np.ceil(np.log2(len(shares))) + 1e-5


def test_a_mixture_adds_up_its_shares_once():
    class Counted(float):
        sums = 0

        def __radd__(self, other):
            Counted.sums += 1
            return other + float(self)

    part = data.take(np.zeros(1), 1)
    Mixture({str(i): part for i in range(100)}, {str(i): Counted(1) for i in range(100)})
    assert Counted.sums == 100


WEB, CODE = {"x": np.arange(10)}, {"x": np.arange(100, 107)}


def drawn(workdir, web, strategy="jit", devices=2, **changes):
    """Trains on a mixture, and gives every example of the run so far, in order."""

    def loss(model, batch, ctx):
        slots = np.eye(8, dtype=np.float32)[None] * ctx.gather(batch["x"])[:8, None]
        return {
            "loss": 0 * model.w * batch["x"],
            "x": meshfit.metrics.Sum(slots.sum(1) + 0 * batch["x"][:, None]),
        }

    config = configure(strategy, devices, batch_size=8, shuffle=True, log_every=1, **changes)
    config.workdir = workdir
    make(config, zero_weight, data.mix({"web": (WEB, web), "code": (CODE, 1)}), loss).fit()
    return np.concatenate([line["x"] for line in logged(workdir)]).astype(int) // 8


def test_a_mixture_resumes_on_any_layout_and_each_part_has_its_own_epochs(tmp_path):
    whole = drawn(tmp_path / "a", 3, steps=5)
    drawn(tmp_path / "b", 3, "pmap", 4, steps=2)
    np.testing.assert_array_equal(drawn(tmp_path / "b", 3, steps=5), whole)
    epochs = whole[whole < 100].reshape(3, 10)
    assert (np.sort(epochs) == WEB["x"]).all() and (epochs[0] != epochs[1]).any()
    last = logged(tmp_path / "a")[-1]
    assert (last["epochs/web"], last["epochs/code"]) == pytest.approx((3, 10 / 7))

    # With other shares, each part goes on from its own count.
    longer = drawn(tmp_path / "a", 1 / 3, steps=11)
    assert (longer[40:] >= 100).sum() == 36
    assert (np.sort(longer[longer >= 100][:42].reshape(6, 7)) == CODE["x"]).all()
    assert sorted(longer[longer < 100][30:40]) == list(range(10))


def test_what_a_mixture_cannot_do_is_refused(tmp_path):
    with pytest.raises(meshfit.UsageError, match="is a mixture. Set steps"):
        drawn(tmp_path, 1, epochs=1)
    with pytest.raises(meshfit.UsageError, match="share of 'web'"):
        data.mix({"web": (WEB, -1)})
    with pytest.raises(meshfit.UsageError, match="'web' must be a name for a .source, share. pair"):
        data.mix({"web": WEB})
    with pytest.raises(meshfit.UsageError, match="'y'"):
        source = data.mix({"web": (WEB, 1), "other": ({"y": np.arange(3)}, 1)})
        make(configure(), zero_weight, source, lambda model, batch, ctx: model.w * batch["x"]).fit()
