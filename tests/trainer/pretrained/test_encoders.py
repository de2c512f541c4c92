"""Text encoders, vision models and heads. Expected values are from `transformers` and `peft`."""

import json

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy
from decoders import SIZES, export, tuner
from flax import nnx
from support import assert_close, no_false_alarm

import meshfit

pytestmark = [pytest.mark.libraries, no_false_alarm]
WIDTHS = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
WIDTHS |= {"num_attention_heads": 4, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
TEXT = WIDTHS | {"vocab_size": 48, "max_position_embeddings": 12}
RESNET = {"embedding_size": 8, "hidden_sizes": [16, 16], "depths": [2, 1]}
# The class that each is published as, its config, and its class with a head.
FAMILIES = {
    "bert": ("BertForMaskedLM", TEXT, "BertForSequenceClassification"),
    "roberta": ("RobertaModel", TEXT, "RobertaForSequenceClassification"),
    "xlm-roberta": ("XLMRobertaForMaskedLM", TEXT, "XLMRobertaForSequenceClassification"),
    "vit": ("ViTForImageClassification", WIDTHS | {"image_size": 16, "patch_size": 8}, None),
    "resnet": ("ResNetForImageClassification", RESNET | {"num_labels": 3}, None),
    "llama": ("LlamaForCausalLM", SIZES | {"pad_token_id": 1}, "LlamaForSequenceClassification"),
}
RNG = np.random.default_rng(0)
MASK = (np.arange(9) < RNG.integers(3, 10, (8, 1))).astype(np.int32)
TOKENS, TYPES = np.where(MASK, RNG.integers(2, 48, (8, 9)), 1), RNG.integers(2, size=(8, 9))
IMAGES, LABELS = RNG.normal(size=(8, 16, 16, 3)).astype("f"), np.arange(8) % 3


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    import torch
    import transformers

    torch.set_num_threads(1)
    torch.manual_seed(0)
    folders = {}
    for family, (name, fields, _) in FAMILIES.items():
        model = getattr(transformers, name)(transformers.AutoConfig.for_model(family, **fields))
        for name, weight in model.named_parameters():
            torch.nn.init.normal_(weight, float(name.lower().endswith("norm.weight")), 0.3)
        folders[family] = tmp_path_factory.mktemp(family)
        model.save_pretrained(folders[family])
    # As the first BERTs were published.
    weights = safetensors.numpy.load_file(file := folders["bert"] / "model.safetensors")
    older = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
    for new, old in older.items():
        weights = {name.replace(new, old): array for name, array in weights.items()}
    safetensors.numpy.save_file(weights, file, {"format": "pt"})
    return folders


def inputs(family):
    if family in ("vit", "resnet"):
        return (IMAGES,)
    return (TOKENS,) if family == "llama" else (TOKENS, MASK, TYPES)


def load(folder):
    """As the class that its config names."""
    import transformers

    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    model, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    return model


def their_call(model, arrays):
    import torch

    first, *rest = map(torch.tensor, arrays)
    named = dict(zip(("attention_mask", "token_type_ids"), rest, strict=False))
    if first.ndim == 4:
        return model(pixel_values=first.permute(0, 3, 1, 2))[0]
    return model(input_ids=first, **named)[0]


def theirs(model, arrays):
    out = their_call(model.eval(), arrays).detach().numpy()
    return out.transpose(0, 2, 3, 1) if out.ndim == 4 else out


def ours(model, arrays):
    return np.asarray(jax.jit(lambda model: model(*arrays))(model))


def agree(a, b, tolerance):
    print(f"Largest difference: {np.abs(a - b).max():.1e}")
    assert_close(a, b, tolerance)


def three_steps(model, arrays):
    import torch

    optimizer = torch.optim.SGD(model.train().parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(
            their_call(model, arrays), torch.tensor(LABELS)
        ).backward()
        optimizer.step()
    return model


def classifier(folder, family, hub=None, **changes):
    def loss(model, batch, ctx):
        return optax.softmax_cross_entropy_with_integer_labels(model(*batch["x"]), batch["y"])

    def model(rngs):
        return meshfit.from_hub(folder, rngs=rngs, labels=3, **hub or {})

    return tuner(None, model=model, loss=loss, data={"x": inputs(family), "y": LABELS}, **changes)


LAYOUTS = {
    "bert": {"strategy": "fsdp", "devices": 4, "strategy__tensor": 2, "remat": "EncoderBlock"},
    "roberta": {"strategy": "pmap", "devices": 2},
    "xlm-roberta": {"devices": 2, "strategy__stages": 2, "microbatches": 2},
    "vit": {"strategy": "fsdp", "devices": 2, "strategy__sequence": 2},
    "resnet": {"strategy": "pmap", "devices": 2, "remat": "ResidualBlock"},
    "llama": {"microbatches": 2},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_computes_learns_to_classify_and_goes_back(saved, family, tmp_path, capsys):
    import transformers

    arrays, body = inputs(family), meshfit.from_hub(saved[family], rngs=nnx.Rngs(0))
    if family != "llama":
        expected = theirs(transformers.AutoModel.from_pretrained(saved[family]), arrays)
        agree(ours(body, arrays), expected, 2e-4)

    trainer = classifier(saved[family], family, **LAYOUTS[family])
    start, before = load(export(trainer, tmp_path / "start", "hub")), ours(trainer.model, arrays)
    assert type(start).__name__ == (FAMILIES[family][2] or FAMILIES[family][0])
    agree(before, theirs(start, arrays), 2e-4)
    if family == "resnet":  # Its published head has three classes too.
        agree(before, theirs(load(saved[family]), arrays), 2e-4)
    trainer.fit()
    assert family == "resnet" or "exact path" not in capsys.readouterr().out
    after = ours(trainer.model, arrays)
    assert np.abs(after - before).max() > 0.01
    agree(after, theirs(three_steps(start, arrays), arrays), 1e-3)
    agree(after, theirs(load(export(trainer, tmp_path / "out", "hub")), arrays), 2e-4)


def test_a_resnet_keeps_the_statistics_of_each_microbatch(saved):
    trainer = classifier(
        saved["resnet"], "resnet", devices=2, microbatches=2, steps=1, shuffle=False
    )
    trainer.fit()
    reference = load(saved["resnet"]).train()
    for first in range(2):
        their_call(reference, (IMAGES[first::2],))
    expected = reference.resnet.encoder.stages[1].layers[0].layer[2].normalization.running_var
    assert_close(trainer.model.stages[1][0].layer[2].normalization.var[...], expected.numpy())


@pytest.mark.parametrize("family", ["bert", "roberta", "vit", "llama"])
def test_adapters_and_a_new_head_go_to_peft_and_come_back(saved, family, tmp_path):
    import peft

    trainer = classifier(saved[family], family, lora={"rank": 2, "alpha": 6})
    trainer.fit()
    arrays, out = inputs(family), export(trainer, tmp_path / "out", "adapter")
    expected = ours(trainer.model, arrays)
    auto = peft.AutoPeftModel if family == "vit" else peft.AutoPeftModelForSequenceClassification
    loaded = auto.from_pretrained(out, num_labels=3, ignore_mismatched_sizes=True)
    agree(expected, theirs(loaded, arrays), 2e-4)
    loaded.save_pretrained(tmp_path / "theirs")
    again = classifier(saved[family], family, lora__rank=2, init_from=str(tmp_path / "theirs"))
    agree(ours(again.model, arrays), expected, 1e-5)


@pytest.mark.parametrize("rank", [None, 2])
def test_pefts_adapter_counts_at_its_own_rank_and_scale(saved, rank, tmp_path):
    import peft

    options = {"r": 2, "lora_alpha": 5, "use_rslora": True, "init_lora_weights": False}
    options |= {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {"v_proj": 1}}
    options |= {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1]}
    adapted = peft.get_peft_model(load(saved["llama"]), peft.LoraConfig(**options))
    adapted.save_pretrained(tmp_path)
    trainer = tuner(saved["llama"], "fsdp", 2, lora__rank=rank, init_from=str(tmp_path))
    agree(ours(trainer.model, (TOKENS,)), theirs(adapted, (TOKENS,)), 2e-5)

    config = json.loads((file := tmp_path / "adapter_config.json").read_text())
    file.write_text(json.dumps(config | {"use_dora": True}))
    with pytest.raises(meshfit.UsageError, match="use_dora=True"):
        _ = tuner(saved["llama"], init_from=str(tmp_path)).state


def test_an_export_keeps_the_head_and_files_that_the_run_did_not_use(saved, tmp_path):
    import shutil

    base = shutil.copytree(saved["bert"], tmp_path / "base")
    (base / "1_Pooling").mkdir()
    for name in ("modules.json", "1_Pooling/config.json", "my_notes.json"):
        (base / name).write_text("[1]")
    source = load(base)

    def model(rngs):
        return meshfit.from_hub(base, rngs=rngs, vocabulary=50)

    def loss(model, batch, ctx):
        return model(batch)[..., 0]

    trainer = tuner(
        None, model=model, loss=loss, data=TOKENS + 2, steps=1, workdir=tmp_path / "run"
    )
    table = source.bert.embeddings.word_embeddings.weight.detach().numpy()
    assert_close(
        trainer.state.params["tokens"]["embedding"], np.vstack([table, *[table.mean(0)] * 2])
    )
    trainer.fit()
    shutil.rmtree(base)
    exported = load(out := export(trainer, tmp_path / "out", "hub"))
    agree(ours(trainer.model, (TOKENS + 2,)), theirs(exported.bert, (TOKENS + 2,)), 2e-4)
    head, old = exported.cls.predictions, source.cls.predictions
    assert head.transform.dense.weight.equal(old.transform.dense.weight)
    assert head.bias[:48].equal(old.bias) and head.decoder.weight.shape == (50, 16)
    assert (out / "1_Pooling/config.json").read_text() == (out / "modules.json").read_text()
    assert not (out / "my_notes.json").exists()


@pytest.mark.parametrize(
    "family, field",
    [
        ("bert", "hidden_dropout_prob"),
        ("bert", "attention_probs_dropout_prob"),
        ("roberta", "classifier_dropout"),
        ("llama", "attention_dropout"),
    ],
)
def test_dropout_spreads_the_logits_as_much_as_theirs_does(saved, family, field, tmp_path):
    folder = export(classifier(saved[family], family), tmp_path / "out", "hub")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {field: 0.2}))
    arrays = [np.repeat(x[:1], 4000, 0) for x in inputs(family)]
    model = meshfit.from_hub(folder, rngs=nnx.Rngs(0), labels=3)
    assert ours(model, [x[:2] for x in arrays]).std(0).max() < 1e-6
    model.train()
    expected = their_call(load(folder).train(), arrays).detach().numpy().std(0)
    assert np.asarray(nnx.jit(lambda m: m(*arrays))(model)).std(0) == pytest.approx(expected, 0.1)


def test_a_mistake_in_the_inputs_or_the_arguments_is_named(saved):
    bert, vit = (meshfit.from_hub(saved[x], rngs=nnx.Rngs(0)) for x in ("bert", "vit"))
    for call, message in [
        (lambda: bert(np.ones((1, 13), int)), "max_length=12"),
        (lambda: bert(TOKENS, MASK[0]), "mask of shape"),
        (lambda: vit(IMAGES.transpose(0, 3, 1, 2)), r"\(batch, 16, 16, 3\)"),
        (lambda: vit(IMAGES.astype("uint8")), "normalised"),
        (lambda: meshfit.from_hub(saved["vit"], rngs=nnx.Rngs(0), vocabulary=9), "has no tokens"),
        (lambda: meshfit.from_hub(saved["bert"], rngs=nnx.Rngs(0), vocabulary=9), "the 48 rows"),
        (lambda: meshfit.from_hub(saved["bert"], rngs=nnx.Rngs(0), labels=0), "labels=0"),
    ]:
        with pytest.raises(meshfit.UsageError, match=message):
            call()
