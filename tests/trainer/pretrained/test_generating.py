"""`generate`. Its tokens are checked against `transformers` under each layout elsewhere."""

import jax
import numpy as np
import pytest
from decoders import TEXT, TOKENS, export, tiny_llama, tokenizer, tuner
from flax import nnx

import meshfit
from meshfit.pretrained.blocks import Cache

PROMPT = TOKENS[0, :5].tolist()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return meshfit.from_hub(tiny_llama(tmp_path_factory.mktemp("llama")), rngs=nnx.Rngs(0))


def test_other_lengths_and_options_need_no_new_compile(model, caplog):
    model.generate([PROMPT] * 200, 3)
    with jax.log_compiles():
        model.generate(
            [TOKENS.ravel()[: 1 + i % 90] for i in range(200)], 9, temperature=0.5, stop=4
        )
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(0)
        assert "Compiling" in caplog.text


def test_a_row_ends_at_its_own_stop_token_whatever_is_beside_it(model):
    free = model.generate([PROMPT] * 200, 8, stop=())[0]
    first, *others = model.generate([PROMPT, *[TOKENS.ravel()[:70]] * 199], 8, stop=free[2])
    assert len(free) == 8 and first == free[: free.index(free[2]) + 1]
    assert len(others[0]) > len(first)
    file = model.origin.file("config.json").with_name("generation_config.json")
    file.write_text(f'{{"eos_token_id": [{free[0]}]}}')
    assert model.generate([PROMPT] * 200, 8)[0] == free[:1]
    file.unlink()
    assert model.generate([], 8) == [] and model.generate([PROMPT], 0) == [[]]


def test_equal_prompts_draw_independently_at_the_temperature(model):
    logits = np.asarray(jax.jit(lambda model: model(np.array([PROMPT])))(model))[0, -1] / 0.3
    expected = np.exp(logits) / np.exp(logits).sum()
    draws = [model.generate([PROMPT] * 200, 1, temperature=0.3, seed=n) for n in (0, *range(10))]
    assert draws[0] == draws[1] != draws[2]
    shares = np.bincount(np.ravel(draws[1:]), minlength=48) / 2000
    assert expected.max() > 0.15
    assert np.abs(shares - expected).max() < 0.04


@pytest.mark.parametrize(
    "prompts, options, message",
    [
        (["Hello"], {}, "prompt 0 is 'Hello'"),
        (PROMPT, {}, "Give a list of prompts"),
        ([PROMPT, []], {}, "prompt 1 is"),
        ([[48]], {}, "the token 48"),
        ([PROMPT], {"temperature": -1}, "temperature=-1"),
        ([PROMPT], {"stop": "\n"}, "stop="),
    ],
)
def test_a_mistake_is_named(model, prompts, options, message):
    with pytest.raises(meshfit.UsageError, match=message):
        model.generate(prompts, 2, **options)


@pytest.mark.libraries
@pytest.mark.parametrize("top_k, top_p", [(5, None), (None, 0.6), (9, 0.8), (None, 0.0), (99, 1.0)])
def test_top_k_and_top_p_allow_the_tokens_that_transformers_allows(model, top_k, top_p):
    import torch
    import transformers

    scores = torch.tensor(np.array(jax.jit(lambda m: m(np.array([PROMPT])))(model))[:, -1] / 2)
    scores = transformers.TopKLogitsWarper(top_k or 99)(None, scores)
    scores = transformers.TopPLogitsWarper(1.0 if top_p is None else top_p)(None, scores)
    options = {"temperature": 2, "top_k": top_k, "top_p": top_p}
    drawn = [model.generate([PROMPT] * 200, 1, seed=seed, **options) for seed in range(5)]
    assert set(np.ravel(drawn)) == set(np.flatnonzero(scores[0].isfinite()))


def test_it_computes_in_the_runs_precision(tmp_path, monkeypatch):
    seen, attend = [], Cache.attend
    monkeypatch.setattr(
        Cache,
        "attend",
        lambda own, q, *rest: seen.append((q.dtype, own.keys.dtype)) or attend(own, q, *rest),
    )
    model = tuner(tiny_llama(tmp_path), precision="bfloat16").model
    likeliest = np.asarray(jax.jit(lambda m: m(np.array([PROMPT])))(model))[0, -1].argmax()
    assert model.generate([PROMPT], 2)[0][0] == likeliest
    assert {str(dtype) for pair in seen for dtype in pair} == {"bfloat16"}


@pytest.mark.libraries
def test_a_run_keeps_its_template_and_stops_at_the_end_of_turn_that_it_learned(tmp_path):
    import transformers

    base, own = tmp_path / "base", tokenizer()
    own.eos_token = "<go>"  # Not the template's <end>.
    tokenizer("Another template.").save_pretrained(tiny_llama(base, vocab_size=48))
    talk = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "yes"}]
    rows = meshfit.data.pack(meshfit.data.chat([{"messages": talk}] * 8, own), 32)

    def tuned(data):
        def model(rngs):
            return meshfit.from_hub(base, rngs=rngs, vocabulary=len(own))

        def loss(model, batch, ctx):
            return meshfit.Mean(model.losses(batch), batch["weights"])

        optimizer = {"name": "adam", "learning_rate": 0.03}
        changes = {"steps": 60, "optimizer": optimizer, "workdir": tmp_path / "run"}
        return tuner(None, model=model, loss=loss, data=data, **changes)

    tuned(rows).fit()
    later = tuned(TEXT)  # Whose data has no tokenizer.
    prompt = own.apply_chat_template(talk[:1], add_generation_prompt=True, return_dict=False)
    expected = own.encode("yes<end>")
    assert later.model.generate([prompt], 9) == [expected]
    out = export(later, tmp_path / "out", "hub")
    inputs = transformers.AutoTokenizer.from_pretrained(out).apply_chat_template(
        talk[:1], add_generation_prompt=True, return_tensors="pt", return_dict=False
    )
    done = transformers.AutoModelForCausalLM.from_pretrained(out).generate(inputs, max_new_tokens=9)
    assert done[0].tolist() == prompt + expected
