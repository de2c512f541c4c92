"""The examples with several losses, a gathering loss and a loop of their own learn, and resume."""

import subprocess

import numpy as np
import pytest
from support import ROOT, command, logged, saved_steps, wait_until

import meshfit

pytestmark = pytest.mark.slow


def killed_and_resumed(name, workdir, **changes):
    file = ROOT / f"examples/{name}.py"
    flags = [f"--config.{k.replace('__', '.')}={v}" for k, v in changes.items()]
    words = command("train", "--config", file, "--cpu-devices=2", f"--config.workdir={workdir}")
    with subprocess.Popen([*words, *flags, "--config.steps=1000000"]) as job:
        try:
            wait_until(lambda: saved_steps(workdir) or job.poll() is not None)
        finally:
            job.kill()
    config = meshfit.load_config(file)
    config.update(workdir=workdir, strategy={"devices": (0, 1)})
    for key, value in changes.items():
        config[key.replace("__", ".")] = value
    trainer = config.trainer(config)
    assert 0 < trainer.step < config.steps
    trainer.fit()
    return trainer


def test_the_gan_draws_what_looks_like_the_digits(tmp_path):
    trainer = killed_and_resumed("gan", tmp_path, steps=2000, checkpoint__every=500)
    real = trainer.data["train"]
    fake = np.array(trainer.model.draw(np.random.default_rng(0).normal(size=(1000, 16))))
    for statistic, least in ((np.mean, 0.95), (np.std, 0.7)):
        assert np.corrcoef(statistic(real, 0), statistic(fake, 0))[0, 1] > least


def test_the_towers_find_each_docstrings_function(tmp_path):
    options = {"steps": 20, "checkpoint__every": 2, "eval_every": 2, "steps_per_call": 1}
    killed_and_resumed("contrastive", tmp_path, **options)
    first, *_, last = logged(tmp_path, "test")
    assert last["loss"] < 0.9 * first["loss"] and last["accuracy"] > first["accuracy"]


def test_ppo_balances_the_pole(tmp_path):
    killed_and_resumed("ppo", tmp_path, steps=192)
    first, *later = (line["episode_length"] for line in logged(tmp_path, "extra"))
    assert max(later) > 3 * first
