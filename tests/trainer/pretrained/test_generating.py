"""`generate`. Its tokens are checked against `transformers` under each layout elsewhere."""

import jax
import numpy as np
import pytest
from decoders import TOKENS, tiny_llama
from flax import nnx

import meshfit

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
