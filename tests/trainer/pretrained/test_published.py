"""`from_hub` on a folder: what it refuses, and how its weights reach the devices."""

import dataclasses
import json

import jax
import numpy as np
import pytest
from decoders import tiny_llama, tiny_weights, tuner
from flax import nnx
from support import assert_same

import meshfit
from meshfit.weights import tensor_files


def from_hub(folder, **options):
    return meshfit.from_hub(folder, rngs=nnx.Rngs(0), **options)


@pytest.mark.parametrize(
    "fields, named",
    [
        ({"model_type": "gemma"}, "model_type='gemma'.*llama, mistral, mixtral"),
        ({"hidden_act": "mish"}, "hidden_act='mish'"),
        ({"model_type": "mixtral", "router_jitter_noise": 0.1}, "router_jitter_noise=0.1"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": [0]}, "mlp_only_layers="),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30}, "final_logit_softcapping="),
        ({"model_type": "bert", "position_embedding_type": "relative_key"}, "position_embedding_"),
        ({"model_type": "roberta", "is_decoder": True}, "is_decoder=True"),
        ({"model_type": "resnet", "layer_type": "wide"}, "layer_type='wide'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config="),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "rope_scaling.type='dynamic'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "rope_parameters.partial_rotary"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor=None"),
        ({"sliding_window": 8}, "sliding_window=8.*for llama"),
        ({"model_type": "mistral", "mlp_bias": True}, "mlp_bias=True"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 2}, "layer_types="),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "runs no repository's code"),
        ({"num_key_value_heads": 3}, "num_key_value_heads=3"),
        ({"hidden_size": "wide"}, "hidden_size='wide' must be a whole number"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers=1000000000"),
        ({"notes": json.loads("[" * 70 + "]" * 70)}, "over the limit of 64 levels"),
        ({"notes": " " * 2**24}, "over the limit of 16 MiB"),
    ],
)
def test_a_field_that_cannot_be_followed_is_refused_by_name(fields, named, tmp_path):
    with pytest.raises(meshfit.UsageError, match=named):
        from_hub(tiny_llama(tmp_path, **fields))


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"num_hidden_layers": 3}, "have no model.layers.2"),
        ({"intermediate_size": 32}, "wrong shape: model.layers.0.mlp"),
        ({"tie_word_embeddings": True}, "a different lm_head.weight"),
    ],
)
def test_weights_that_do_not_suit_their_config_are_refused(fields, message, tmp_path):
    with pytest.raises(meshfit.UsageError, match=message):
        _ = tuner(tiny_llama(tmp_path, **fields)).state


def test_planning_needs_only_the_config(tmp_path):
    (tiny_llama(tmp_path) / "model.safetensors").unlink()
    plan = meshfit.plan(tuner(tmp_path))
    assert plan.best.parameter_bytes == sum(x.nbytes for x in tiny_weights().values())
    fresh = jax.eval_shape(lambda: from_hub(tmp_path, pretrained=False)(np.ones((1, 3), int)))
    assert fresh.shape == (1, 3, 48)


def test_each_device_reads_its_own_slice_and_no_more(tmp_path, monkeypatch):
    sizes, read_file = {}, tensor_files.read_file

    def counted(name, array):
        def read(index):
            sizes.setdefault(name, []).append((part := array.read(index)).shape)
            return part

        return dataclasses.replace(array, read=read)

    def spy(file):
        return {name: counted(name, array) for name, array in read_file(file).items()}

    monkeypatch.setattr(tensor_files, "read_file", spy)
    trainer = tuner(tiny_llama(tmp_path), "fsdp", 4, strategy__tensor=2)
    ups = [tiny_weights()[f"model.layers.{i}.mlp.up_proj.weight"].T for i in range(2)]
    assert_same(trainer.state.params["layers"]["mlp"]["up_proj"]["kernel"], np.stack(ups))
    assert sizes["model.layers.1.mlp.up_proj.weight"] == [(12, 8)] * 4


def test_decoders_may_be_held_copied_and_given_a_new_head(tmp_path):
    one, other = tiny_llama(tmp_path / "one"), tiny_llama(tmp_path / "other", tiny_weights(1))

    def model(rngs):
        policy, teacher = (meshfit.from_hub(folder, rngs=rngs) for folder in (one, other))
        reference = nnx.clone(policy)
        policy.lm_head = nnx.Linear(16, 2, kernel_init=nnx.initializers.ones, rngs=rngs)
        return nnx.Dict(policy=policy, reference=reference, teacher=teacher)

    params = tuner(None, model=model).state.params
    for name, seed in {"policy": 0, "reference": 0, "teacher": 1}.items():
        assert_same(params[name]["norm"]["scale"], tiny_weights(seed)["model.norm.weight"])
    assert_same(params["policy"]["lm_head"]["kernel"], np.ones((16, 2)))


def test_computing_with_weights_that_are_not_yet_read_is_refused(tmp_path):
    def model(rngs):
        decoder = meshfit.from_hub(tiny_llama(tmp_path), rngs=rngs)
        decoder.norm.scale[...] *= 2
        return decoder

    with pytest.raises(meshfit.UsageError, match="computes with model.norm.weight"):
        _ = tuner(None, model=model).state
