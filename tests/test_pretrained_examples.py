"""The examples that start from a published model, here from a tiny one."""

import json
import subprocess

import numpy as np
import pytest
from decoders import tiny_llama, tiny_weights, tokenizer
from support import ROOT, assert_same, command, logged, run, saved_steps, wait_until

import meshfit
from meshfit.cli.main import main

pytestmark = pytest.mark.slow


@pytest.fixture
def config(tmp_path, request):
    wide = {"model.embed_tokens.weight": (112, 16), "lm_head.weight": (112, 16)}
    weights = tiny_weights() | {n: np.resize(tiny_weights()[n].T, s) for n, s in wide.items()}
    tokenizer().save_pretrained(tiny_llama(tmp_path / "base", weights, vocab_size=112))
    config = meshfit.load_config(f"{ROOT}/examples/{request.param}.py")
    config.update(workdir=str(tmp_path / "run"), strategy={"devices": (0,)}, steps_per_call=1)
    config.update(epochs=None, steps=8, eval_every=8)
    config.update(model={"name": str(tmp_path / "base")}, optimizer={"learning_rate": 0.02})
    config.data.length = 192
    return config


def exported(workdir, out):
    with pytest.raises(SystemExit, match="0"):
        main(["export", "--config", f"{workdir}/config.json", "--format", "hub", "--out", str(out)])
    return meshfit.read_weights(out)


@pytest.mark.parametrize("config", ["chat"], indirect=True)
def test_chat_learns_and_is_exported_with_its_template(config, tmp_path):
    before = (trainer := config.trainer(config)).evaluate("test")["loss"]
    trainer.fit()
    assert logged(config.workdir, "test")[-1]["loss"] < 0.9 * before
    assert exported(config.workdir, tmp_path / "out")["lm_head.weight"].shape == (112, 16)
    assert (tmp_path / "out/chat_template.jinja").read_text() == tokenizer().chat_template


@pytest.mark.parametrize("config", ["dpo"], indirect=True)
def test_dpo_prefers_the_chosen_answers_and_exports_the_policy(config, tmp_path):
    trainer = config.trainer(config)
    assert trainer.evaluate("test")["loss"] == pytest.approx(np.log(2), abs=1e-4)
    trainer.fit()
    assert logged(config.workdir, "test")[-1]["loss"] < 0.5
    name, reference = "model.layers.1.mlp.up_proj.weight", trainer.state.params["reference"]
    assert_same(reference["layers"]["mlp"]["up_proj"]["kernel"][1], tiny_weights()[name].T)
    assert (
        np.abs(exported(config.workdir, tmp_path / "out")[name] - tiny_weights()[name]).max() > 0.01
    )


def test_pretraining_goes_from_raw_files_to_text_through_a_kill_and_other_devices(tmp_path):
    tokenizer().save_pretrained(tiny_llama(tmp_path / "base", vocab_size=112))
    for shard in range(3):
        (tmp_path / f"{shard}.txt").write_text("def abc " * 200, "utf-8-sig")
    keys = {"model.name": tmp_path / "base", "workdir": (workdir := tmp_path / "run")}
    keys |= {"data.files": tmp_path / "*.txt", "data.cache": tmp_path / "tokens", "data.length": 48}
    keys |= {
        "optimizer.learning_rate": 0.01,
        "checkpoint.every": 50,
        "optimizer.schedule": "constant",
    }
    words = ["train", "--config", ROOT / "examples/pretrain.py"]
    words += [f"--config.{key}={value}" for key, value in keys.items()]
    with subprocess.Popen(command(*words, "--config.steps=99999", "--cpu-devices", 2)) as first:
        try:
            wait_until(lambda: saved_steps(workdir) or first.poll() is not None)
        finally:
            first.kill()
    step = saved_steps(workdir)[-1]
    result = run(command(*words, f"--config.steps={step + 200}", "--cpu-devices", 1))
    assert f"Resuming from step {step}" in result.stdout and "Tokenising" not in result.stderr
    assert "abcdefabc" in logged(workdir, "samples")[-1]["sample"].replace(" ", "")


def test_the_conversations_say_who_wrote_them_and_pack_tightly(smollm2):
    import transformers

    lines = (ROOT / "examples/conversations.jsonl").read_text().splitlines()
    rows, own = list(map(json.loads, lines)), transformers.AutoTokenizer.from_pretrained(smollm2)
    assert {row["origin"] for row in rows} == {"model-written"}
    source = meshfit.data.chat(rows, own)
    answer = own.decode(source[0]["targets"][source[0]["weights"] == 1])
    assert answer == rows[0]["messages"][-1]["content"] + "<|im_end|>"
    train = meshfit.data.take(source, np.arange(12, len(rows)))
    assert np.mean([row["segments"] > 0 for row in meshfit.data.pack(train, 512)]) >= 0.95
