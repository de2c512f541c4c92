import numpy as np
import pytest
from sklearn import metrics as reference
from support import configure, logged, make, zero_weight

import meshfit
from meshfit import metrics


def test_metrics_that_are_not_means_are_exact(strategy, tmp_path):
    rng = np.random.default_rng(0)
    data = {"true": rng.integers(4, size=(26, 3)), "guess": rng.integers(3, size=(26, 3))}
    data |= {"nll": rng.random((26, 3)) * 3, "mask": rng.random((26, 3)) < 0.7}

    def loss(model, batch, ctx):
        guess, true, mask = batch["guess"], batch["true"], batch["mask"]
        return {
            "loss": 0 * model.w * batch["nll"],
            "perplexity": metrics.perplexity(batch["nll"], mask),
            "f1": metrics.f1(guess, true, 5, mask),
            "binary": metrics.f1(guess > 0, true > 0, weights=mask, average="binary"),
            "confusion": metrics.confusion_matrix(guess, true - 100 * ~mask, 5),
            "auroc": metrics.auroc(batch["nll"] / 3, true % 2, mask, bins=1024),
            "norm": metrics.Sum(batch["nll"] ** 2, np.sqrt),
        }

    config = configure(strategy, 3, batch_size=13, microbatches=2, steps=2, workdir=tmp_path)
    trainer = make(config, zero_weight, data, loss)
    trainer.fit()
    true, guess = data["true"][data["mask"]], data["guess"][data["mask"]]
    for got in (trainer.evaluate("train"), logged(tmp_path)[0]):
        assert got["perplexity"] == pytest.approx(np.exp(data["nll"][data["mask"]].mean()))
        assert got["f1"] == pytest.approx(reference.f1_score(true, guess, average="macro"))
        assert got["binary"] == pytest.approx(reference.f1_score(true > 0, guess > 0))
        area = reference.roc_auc_score(true % 2, data["nll"][data["mask"]] / 3 * 1024 // 1)
        assert got["auroc"] == pytest.approx(area)
        assert got["confusion"] == reference.confusion_matrix(true, guess, labels=range(5)).tolist()
        assert type(got["confusion"][0][0]) is int
        assert got["norm"] == pytest.approx(np.linalg.norm(data["nll"], axis=0))


@pytest.mark.parametrize("arguments", [(), (np.ones(32, bool),)], ids=["none", "a mask"])
def test_f1_does_not_guess_the_number_of_classes(arguments):
    def loss(model, batch, ctx):
        return {"loss": model.w * batch, "f1": metrics.f1(batch, batch, *arguments)}

    with pytest.raises(ValueError, match="'f1' from loss.. needs the number of classes"):
        make(configure(), zero_weight, np.arange(32) % 3, loss).fit()


def test_f1_takes_memory_in_proportion_to_its_classes():
    def peak(classes):
        def loss(model, y, ctx):
            return {"loss": model.w * y, "f1": metrics.f1(y, y, classes)}

        trainer = make(configure("jit", 1), zero_weight, np.arange(32), loss)
        return meshfit.plan(trainer, "64GiB").best.peak_bytes

    assert peak(3000) <= 11 * peak(300)


def test_auroc_in_bins_refuses_logits():
    def loss(model, x, ctx):
        return {"loss": model.w * x, "auroc": metrics.auroc(x, x > 0, bins=16)}

    with pytest.raises(meshfit.UsageError, match="sigmoid"):
        make(configure(), zero_weight, np.linspace(-2, 2, 32), loss).evaluate("train")
