"""The examples that start from a published model, here from a tiny one."""

import json
import subprocess

import jax
import numpy as np
import pytest
from decoders import tiny_llama, tiny_weights, tokenizer
from flax import nnx
from support import (
    ROOT,
    assert_close,
    assert_same,
    command,
    logged,
    no_false_alarm,
    run,
    saved_steps,
    wait_until,
)

import meshfit
from meshfit.cli.main import main

pytestmark = [pytest.mark.slow, no_false_alarm]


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


def example(name, tmp_path, **changes):
    config = meshfit.load_config(f"{ROOT}/examples/{name}.py")
    config.update(workdir=str(tmp_path / "run"), strategy={"devices": (0,)}, steps_per_call=1)
    config.update(changes)
    return config.trainer(config)


def test_grpo_raises_the_reward_with_new_draws_in_each_round(tmp_path):
    wide = {"model.embed_tokens.weight": (112, 16), "lm_head.weight": (112, 16)}
    weights = tiny_weights() | {n: np.resize(tiny_weights()[n].T, s) for n, s in wide.items()}
    short = tokenizer("{{ messages[0].content }}<end>")
    short.save_pretrained(tiny_llama(tmp_path / "base", weights, vocab_size=112))
    changes = {"model": {"name": str(tmp_path / "base")}, "optimizer": {"learning_rate": 0.01}}
    example("grpo", tmp_path, steps=40, lora={"rank": None}, **changes).fit()
    rounds = logged(tmp_path / "run", "extra")
    rewards = [line["reward"] for line in rounds]
    assert np.mean(rewards[-5:]) > 1.5 * np.mean(rewards[:5])
    assert len({line["answer"] for line in rounds[:10]}) == 10


def test_the_image_classifier_learns_and_its_export_takes_files(tmp_path):
    import transformers
    from PIL import Image

    base, sizes = tmp_path / "base", {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]}
    transformers.set_seed(0)
    transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes)).save_pretrained(
        base
    )
    transformers.ConvNextImageProcessorPil(size={"shortest_edge": 16}).save_pretrained(base)
    for kind, color in [("grass", (60, 160, 70)), ("sky", (90, 140, 230))]:
        (tmp_path / "photos" / kind).mkdir(parents=True)
        for i in range(10):
            Image.new("RGB", (40 + i, 30), color).save(tmp_path / f"photos/{kind}/{i}.png")
    changes = {"model": {"name": str(base)}, "data": {"folder": str(tmp_path / "photos")}}
    trainer = example(
        "image_classifier", tmp_path, epochs=60, optimizer={"learning_rate": 0.01}, **changes
    )
    trainer.fit()
    assert trainer.evaluate("test")["accuracy"] == 1
    trainer.export(tmp_path / "out", "hub")
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path / "out", backend="pil")
    pixels = processor(Image.open(tmp_path / "photos/sky/0.png"), return_tensors="pt").pixel_values
    theirs = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "out")(pixels)
    ours = jax.jit(lambda model: model(pixels.permute(0, 2, 3, 1).numpy()))(trainer.model)
    assert_close(ours, theirs.logits.detach().numpy(), 2e-4)


def test_the_sentence_encoder_comes_back_whole_in_sentence_transformers(minilm, tmp_path):
    from sentence_transformers import SentenceTransformer

    trainer = example("sentence_encoder", tmp_path, epochs=None, steps=2, model={"name": minilm})
    trainer.fit()
    assert logged(tmp_path / "run", "test")[-1]["recall"] > 0.8
    trainer.export(tmp_path / "out", "hub")
    theirs, texts = SentenceTransformer(str(tmp_path / "out")), ["Why is the sky blue?", "Light."]
    tokens, mask = (
        np.array(theirs.tokenizer(texts, padding=True)[x]) for x in ("input_ids", "attention_mask")
    )
    means = (np.asarray(jax.jit(lambda m: m(tokens, mask))(trainer.model)) * mask[..., None]).sum(1)
    assert_close(means / np.linalg.norm(means, axis=1, keepdims=True), theirs.encode(texts), 2e-4)
    assert np.abs(SentenceTransformer(minilm).encode(texts) - theirs.encode(texts)).max() > 1e-3


@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "FacebookAI/roberta-base",
        "sentence-transformers/all-MiniLM-L6-v2",
        "google/vit-base-patch16-224",
        "microsoft/resnet-50",
    ],
)
def test_real_weights_give_the_outputs_of_transformers(name, request):
    if not request.config.getoption("every_arrangement"):
        pytest.skip("downloads 1.5 GB")
    import torch
    import transformers

    if "vit" in name or "resnet" in name:
        given = [np.random.default_rng(0).normal(size=(2, 224, 224, 3)).astype("f")]
        auto, labels = transformers.AutoModelForImageClassification, 1000
        tensors = [torch.tensor(given[0]).permute(0, 3, 1, 2)]
    else:
        texts = ["A short one.", "And a sentence that is long enough to leave the other padded."]
        both = transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True)
        given, auto, labels = (
            [np.array(both[x]) for x in ("input_ids", "attention_mask")],
            transformers.AutoModel,
            None,
        )
        tensors = list(map(torch.tensor, given))
    model = meshfit.from_hub(name, labels=labels, rngs=nnx.Rngs(0))
    ours, theirs = jax.jit(lambda m: m(*given))(model), auto.from_pretrained(name)(*tensors)[0]
    print(f"{name}: {(gap := np.abs(ours - theirs.detach().numpy()).max()):.1e}")
    assert gap < 2e-4
