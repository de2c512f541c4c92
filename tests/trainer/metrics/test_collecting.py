import numpy as np
import pytest
from sklearn import metrics as reference
from support import configure, logged, make, zero_weight

import meshfit
from meshfit import metrics
from meshfit.metrics import collecting

rng = np.random.default_rng(0)
LABELS = rng.random(3001) < 0.3
RARE = rng.random(3001) < 0.003
NOISE = rng.normal(size=3001).astype("f")
CASES = {
    "ties": (np.round(NOISE + LABELS), LABELS, None),
    "weights": (NOISE + LABELS, LABELS, rng.random(3001) * (rng.random(3001) < 0.8)),
    "a rare event": (1e-6 * np.exp(NOISE + 2 * RARE), RARE, None),
    "confident": (1 - 1e-5 * np.exp(NOISE - LABELS), LABELS, None),
    "any range": (1e4 * (NOISE + LABELS), LABELS.astype(int), None),
}


def ranked(model, batch, ctx):
    found = {"loss": 0 * model.w * batch["ties"][0]}
    for name, given in batch.items():
        found[f"{name} auroc"] = metrics.auroc(*given)
        found[f"{name} precision"] = metrics.average_precision(*given)
    return found


def test_ranking_metrics_are_scikit_learns(strategy):
    data = {name: tuple(x for x in given if x is not None) for name, given in CASES.items()}
    config = configure(strategy, 4, batch_size=1000, microbatches=2, steps=3)
    trainer = make(config, zero_weight, data, ranked)
    trainer.fit()
    for got, end in ((trainer.evaluate("train"), None), (trainer.history[0], 3000)):
        for name, (scores, labels, weights) in CASES.items():
            given = labels[:end], scores[:end].astype("f")
            weights = None if weights is None else weights[:end]
            area = reference.roc_auc_score(*given, sample_weight=weights)
            precision = reference.average_precision_score(*given, sample_weight=weights)
            assert got[f"{name} auroc"] == pytest.approx(area, abs=1e-7)
            assert got[f"{name} precision"] == pytest.approx(precision, abs=1e-7)


@pytest.mark.parametrize("share", [0.5, 1e-4])
def test_the_training_log_keeps_a_summary_that_is_good_to_a_thousandth(share, tmp_path):
    rng = np.random.default_rng(1)
    labels = rng.random((160, 4096)) < share
    drift = np.linspace(0, 2, 160)[:, None]  # As when the model learns.
    scores = (rng.normal(size=labels.shape) + (2 + drift) * labels - drift).astype("f")

    def loss(model, batch, ctx):
        both = {"auroc": metrics.auroc(*batch), "precision": metrics.average_precision(*batch)}
        return {"loss": 0 * model.w * batch[0], **both}

    config = configure("jit", 1, batch_size=8, steps=20, steps_per_call=1)
    trainer = make(config, zero_weight, (scores, labels), loss)
    trainer.fit()
    got, given = trainer.history[0], (labels.ravel(), scores.ravel())
    assert got["auroc"] == pytest.approx(reference.roc_auc_score(*given), abs=1e-3)
    assert got["precision"] == pytest.approx(reference.average_precision_score(*given), abs=1e-3)


def gathered(model, x, ctx):
    both = {"x": x, "pair": (2 * x).astype("bfloat16")[:, None] * np.ones(2, "bfloat16")}
    return {
        "loss": 0 * model.w * x,
        "all": metrics.Collect(both, lambda found: [found["x"], found["pair"][:, 1] / 2]),
        "worst": metrics.Collect(x, np.max),
    }


@pytest.mark.parametrize("microbatches", [1, 2])
def test_collect_gets_every_row_in_the_sources_order(strategy, microbatches):
    config = configure(strategy, 2, batch_size=8, microbatches=microbatches, steps=2)
    trainer = make(config, zero_weight, np.arange(19), gathered)
    trainer.fit()
    assert trainer.evaluate("train")["all"] == [list(range(19))] * 2
    assert trainer.history[0]["all"] == [list(range(16))] * 2


def test_what_was_collected_since_the_last_line_survives_a_stop_and_can_be_the_best(tmp_path):
    class Failing(meshfit.Callback):
        every = 2

        def on_step(self, run):
            raise KeyError

    config = configure("jit", 1, batch_size=4, steps=3, workdir=tmp_path, eval_every=3)
    config.checkpoint.best = "max:worst"
    data = {"train": np.arange(12), "test": np.arange(5)}
    with pytest.raises(KeyError):
        make(config, zero_weight, data, gathered).fit([Failing()])
    trainer = make(config, zero_weight, data, gathered)
    assert trainer.step == 2
    trainer.fit()
    assert logged(tmp_path)[0]["all"][0] == list(range(12))
    assert type(trainer).load(tmp_path, "best").step == 3


def test_too_much_to_collect_is_refused_before_the_first_step(monkeypatch):
    def loss(model, x, ctx):
        return {"loss": model.w * x, "all": metrics.Collect(x[:, None] * np.ones(2**16), len)}

    trainer = make(configure("jit", 1, steps=100), zero_weight, np.zeros(10**5), loss)
    with pytest.raises(meshfit.UsageError, match="'all' would collect 800.0 MiB.*Lower log_every"):
        trainer.fit()
    with pytest.raises(meshfit.UsageError, match="24.4 GiB in an evaluation.*limit is 1.00 GiB"):
        trainer.evaluate("train")
    monkeypatch.setattr(collecting, "EVALUATION_BYTES", 2**24)
    with pytest.raises(meshfit.UsageError, match="24.0 MiB in an evaluation"):
        trainer.evaluate(meshfit.data.from_stream(lambda: iter(np.zeros(1000))))
    assert trainer.step == 0


def test_labels_are_0_or_1_or_ignored_and_a_nan_is_not_hidden():
    def result(scores, labels):
        def loss(model, batch, ctx):
            return {"loss": model.w * batch[1], "auroc": metrics.auroc(*batch)}

        data = np.float32(scores), np.array(labels)
        return make(configure("jit", 1), zero_weight, data, loss).evaluate("train")["auroc"]

    assert result([1, 2, 3, np.nan], [0, 1, 0, -100]) == 0.5
    assert np.isnan(result([1, 2, 3, np.nan], [0, 1, 0, 1]))
    with pytest.raises(meshfit.UsageError, match="labels that are 0 or 1"):
        result([1, 2, 3, 4], [0, 1, 2, 1])
    with pytest.raises(meshfit.UsageError, match="labels -1 and 1.*labels > 0"):
        result([1, 2, 3, 4], [-1, 1, -1, 1])
    assert result([1, 2, 3, 4], [0, 1, -1, -1]) == 1


def test_a_log_line_that_lacks_a_class_has_no_number_and_does_not_stop_the_run():
    def loss(model, batch, ctx):
        return {"loss": model.w * batch[0], "precision": metrics.average_precision(*batch)}

    data = np.float32([1, 2, 3, 4]), np.array([1, -1, 1, -1])
    trainer = make(configure("jit", 1, batch_size=4), zero_weight, data, loss)
    trainer.fit()
    assert trainer.history[0]["precision"] is None
