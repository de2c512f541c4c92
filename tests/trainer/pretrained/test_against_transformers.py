"""Every expected value here is computed by `transformers` or `peft`, in float32."""

import json

import jax
import numpy as np
import pytest
from decoders import SIZES, TEXT, TOKENS, export, tuner
from flax import nnx
from support import assert_close, no_false_alarm

import meshfit
from meshfit.export import drafts

pytestmark = no_false_alarm
LLAMA3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "rope_theta": 3.0, "factor": 4.0, "beta_fast": 4.0}
YARN |= {"original_max_position_embeddings": 16, "beta_slow": 0.5}
FAMILIES = {
    "llama": {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True, "head_dim": 8},
    "mistral": {"sliding_window": 5, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "qwen3": {"tie_word_embeddings": True, "head_dim": 6, "pad_token_id": int(TOKENS[0, 1])},
    "gemma3_text": {
        "head_dim": 6,
        "sliding_window": 4,
        "layer_types": ["sliding_attention", "full_attention"],
        "query_pre_attn_scalar": 3,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "mixtral": {"num_local_experts": 4, "head_dim": 8, "rope_parameters": YARN},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
}
PROMPTS = [list(TOKENS[0, :1]), list(TOKENS[1, :7]), list(TOKENS.ravel()[:75])]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    import torch
    import transformers

    torch.set_num_threads(1)
    torch.manual_seed(0)
    folders = {}
    for family, fields in FAMILIES.items():
        config = transformers.AutoConfig.for_model(family, **SIZES, **fields, eos_token_id=7)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for name, weight in model.named_parameters():  # Biases and norms start out trivial.
            torch.nn.init.normal_(weight, float("norm" in name and "gemma" not in family), 0.3)
        folders[family] = tmp_path_factory.mktemp(family)
        model.save_pretrained(
            folders[family],
            max_shard_size="10KB" if family == "llama" else "1GB",
            save_original_format=family != "qwen3_moe",
        )
    return folders


def load(name):
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype="float32", output_loading_info=True
    )
    assert not (report["missing_keys"] or report["unexpected_keys"])
    return model


def load_adapter(folder):
    import peft

    return peft.AutoPeftModelForCausalLM.from_pretrained(folder, dtype="float32")


def their_logits(model, tokens=TOKENS):
    import torch

    with torch.no_grad():
        return model(torch.tensor(tokens)).logits.numpy()


def our_logits(model, tokens=TOKENS):
    return np.asarray(jax.jit(lambda model: model(tokens))(model))


def three_steps(model):
    import torch

    optimizer, tokens = torch.optim.SGD(model.parameters(), 0.1), torch.tensor(TOKENS)
    for _ in range(3):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    return model


def greedy(model, prompts, count):
    import torch

    def one(prompt):
        tokens = torch.tensor([prompt])
        mask = torch.ones_like(tokens)
        done = model.generate(tokens, attention_mask=mask, max_new_tokens=count, do_sample=False)
        return done[0, len(prompt) :].tolist()

    return list(map(one, prompts))


def agree(ours, theirs, tolerance):
    print(f"Largest difference: {np.abs(ours - theirs).max():.1e}")
    assert_close(ours, theirs, tolerance)


@pytest.mark.libraries
@pytest.mark.parametrize(
    "family, layout",
    [
        ("llama", {"strategy": "fsdp", "devices": 4, "strategy__tensor": 2}),
        ("mistral", {"strategy": "fsdp", "devices": 4, "strategy__sequence": 2}),
        (
            "qwen2",
            {"devices": 4, "strategy__stages": 2, "microbatches": 2, "remat": "DecoderBlock"},
        ),
        ("qwen3", {"strategy": "pmap", "devices": 2}),
        ("gemma3_text", {"devices": 2, "strategy__stages": 2, "microbatches": 2}),
        ("mixtral", {"strategy": "fsdp", "devices": 4, "strategy__experts": 2}),
        ("qwen3_moe", {"microbatches": 2}),
    ],
    ids=[
        "llama-tensor",
        "mistral-sequence",
        "qwen2-stages",
        "qwen3-pmap",
        "gemma3-stages",
        "mixtral-experts",
        "qwen3_moe",
    ],
)
def test_a_family_computes_learns_generates_and_goes_back(saved, family, layout, tmp_path, capsys):
    theirs, trainer = load(saved[family]), tuner(saved[family], **layout)
    before = their_logits(theirs)
    agree(our_logits(trainer.model), before, 2e-4)
    assert trainer.model.generate(PROMPTS, 20) == greedy(theirs, PROMPTS, 20)

    trainer.fit()
    assert "exact path" not in capsys.readouterr().out
    after = our_logits(trainer.model)
    agree(after, their_logits(three_steps(theirs)), 1e-3)
    assert np.abs(after - before).max() > 0.1
    agree(after, their_logits(load(export(trainer, tmp_path / "out", "hub"))), 2e-4)


@pytest.mark.libraries
def test_the_older_form_of_a_config_reads_the_same(saved, tmp_path):
    config = json.loads((saved["llama"] / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    for file in saved["llama"].glob("model*"):
        (tmp_path / file.name).symlink_to(file)
    (tmp_path / "config.json").write_text(json.dumps(config), "utf-8-sig")
    model = meshfit.from_hub(tmp_path, rngs=nnx.Rngs(0))
    agree(our_logits(model), their_logits(load(saved["llama"])), 2e-4)


@pytest.mark.libraries
def test_adapters_learn_as_pefts_do_and_both_exports_load(saved, tmp_path, monkeypatch):
    import peft

    options = {"strategy__tensor": 2, "strategy__stages": 2, "microbatches": 2}
    trainer = tuner(saved["llama"], "fsdp", 8, lora={"rank": 3, "alpha": 6}, **options)
    start = export(trainer, tmp_path / "start", "adapter")
    theirs = peft.PeftModel.from_pretrained(load(saved["llama"]), start, is_trainable=True)
    trainer.fit()
    ours = our_logits(trainer.model)
    assert np.abs(ours - their_logits(theirs)).max() > 0.1
    agree(ours, their_logits(three_steps(theirs)), 1e-3)

    agree(ours, their_logits(load_adapter(export(trainer, tmp_path / "a", "adapter"))), 2e-4)
    monkeypatch.setattr(drafts, "SHARD_BYTES", 8000)
    merged = export(trainer, tmp_path / "merged", "hub")
    agree(ours, their_logits(load(merged)), 2e-4)
    sizes = [file.stat().st_size for file in merged.glob("*.safetensors")]
    assert len(sizes) > 3 and max(sizes) < 8000 + 2000  # With a header.


@pytest.mark.libraries
@pytest.mark.parametrize(
    "family, train", [("qwen3", ("embed_tokens", "*norm")), ("qwen2", ("lm_head", "*/bias"))]
)
def test_what_trains_beside_adapters_on_bfloat16_goes_with_them(saved, family, train, tmp_path):
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(saved[family], dtype="bfloat16")
    base.save_pretrained(tmp_path / "base")

    def model(rngs):
        return meshfit.from_hub(tmp_path / "base", rngs=rngs, param_dtype="bfloat16")

    lora = {"rank": 2, "targets": ("*/q_proj", "*/down_proj"), "train": train}
    trainer = tuner(None, model=model, lora=lora)
    trainer.fit()
    down = trainer.state.params["layers"]["mlp"]["down_proj"]
    assert (down["kernel"].dtype, down["lora_a"].dtype) == ("bfloat16", "float32")
    ours = our_logits(trainer.model)
    agree(ours, their_logits(load_adapter(export(trainer, tmp_path / "a", "adapter"))), 2e-4)
    agree(ours, their_logits(load(export(trainer, tmp_path / "merged", "hub"))), 2e-4)


@pytest.mark.libraries
def test_a_packed_row_gives_the_losses_of_its_examples(saved):
    import torch

    theirs = load(saved["qwen2"])
    examples = [{n: x[i, : 3 + i] for n, x in TEXT.items()} for i in range(5)]
    (row,) = meshfit.data.pack(examples, 32)
    model = meshfit.from_hub(saved["qwen2"], rngs=nnx.Rngs(0))
    losses = jax.jit(lambda model: model.losses({n: x[None] for n, x in row.items()}))(model)
    expected = [
        torch.nn.functional.cross_entropy(
            torch.tensor(their_logits(theirs, x["inputs"][None])[0]),
            torch.tensor(x["targets"]),
            reduction="none",
        )
        for x in reversed(examples)
    ]
    agree(np.asarray(losses[0]), np.concatenate([*expected, np.zeros(7)]), 1e-5)


@pytest.mark.slow
def test_smollm2(smollm2):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2)
    prompts = [
        tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, return_dict=False
        )
        for text in ("What is 2 + 2?", "Name the capital of France, and then say what it is like.")
    ]
    ours, theirs = meshfit.from_hub(smollm2, rngs=nnx.Rngs(0)), load(smollm2)
    tokens = np.array(prompts[1:])
    agree(our_logits(ours, tokens), their_logits(theirs, tokens), 2e-4)
    assert ours.generate(prompts, 10) == greedy(theirs, prompts, 10)
