import numpy as np
import pytest
from support import configure, make, zero_weight

import meshfit

rng = np.random.default_rng(0)
STAMPS = 1.7e9 + np.arange(1000.0)
YEAR = 1.7e9 + rng.uniform(0, 3e7, 1000)
RUINED = {
    "timestamps": {"t": STAMPS},
    "one column of many": {"t": np.column_stack([rng.normal(size=1000), STAMPS])},
    "a start and an end": {"t": YEAR, "end": YEAR + rng.uniform(1, 60, 1000)},
    "windows": {"t": YEAR[:, None] + np.arange(5)},
    "zero for missing": {"t": np.where(rng.random(1000) < 0.02, 0, STAMPS)},
    "small steps": {"t": 1 + 1e-10 * np.arange(1000)},
}
ORDINARY = {
    "noise": rng.normal(size=(1000, 50)),
    "a constant": np.full(1000, 0.1),
    "a constant with rounding": rng.dirichlet(np.ones(5), 1000).sum(1),
    "a fine grid": np.linspace(1, 2, 10**6),
    "large": np.exp(rng.normal(25, 2, (1000, 20))),
    "times over a year": YEAR,
    "saturated probabilities": 1 - 10 ** rng.uniform(-14, -9, 1000),
    "gaps": np.where(rng.random(1000) < 0.5, np.nan, rng.normal(size=1000)),
}


def reading(data, field="t"):
    def loss(model, batch, ctx):
        return model.w * (batch[field] > 0)

    return make(configure("jit", 1, batch_size=16), zero_weight, data, loss)


@pytest.mark.parametrize("name", RUINED)
def test_float64_that_would_be_ruined_is_refused_with_its_field_and_the_fix(name):
    with pytest.raises(meshfit.UsageError, match="field 't' is float64.*Subtract a reference"):
        reading(RUINED[name]).fit()


def test_wherever_it_comes_from():
    trainer = reading([{"t": t} for t in STAMPS])
    with pytest.raises(meshfit.UsageError, match="from 1700000000 to"):
        trainer.evaluate("train")
    with pytest.raises(meshfit.UsageError, match="float64"), trainer.training() as run:
        run.train_on({"t": STAMPS[:16]})
    assert trainer.step == 0


def test_a_field_that_is_not_read_and_ordinary_data_pass():
    data = {name: x[:: len(x) // 1000] for name, x in ORDINARY.items()}
    assert reading({"t": STAMPS, "x": data["noise"]}, "x").evaluate("train")["examples"] == 1000
    for column in ORDINARY.values():
        trainer = reading({"t": column})
        trainer.fit()
        assert trainer.step == 1
