import copy
import importlib
import json
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ml_collections import ConfigDict
from small import Small

import meshfit
from meshfit.configs import stored
from meshfit.configs.class_names import resolve
from meshfit.configs.overrides import apply_override
from meshfit.configs.validation import validate
from meshfit.configs.values import read_argument, whole


@pytest.mark.parametrize(
    ("key", "right"),
    [
        ("batchsize", "batch_size"),
        ("strategy.device", "strategy.devices"),
        ("optimizer.lr", "optimizer.learning_rate"),
        ("learning_rate", "optimizer.learning_rate"),
    ],
)
def test_a_mistyped_key_suggests_the_right_one(key, right):
    for config in (meshfit.default_config(), pickle.loads(pickle.dumps(meshfit.default_config()))):
        with pytest.raises(meshfit.UsageError, match=f"Did you mean '{right}'"):
            copy.deepcopy(config)[key] = 1


def test_a_dict_or_a_plain_config_does_not_get_past_the_check():
    with pytest.raises(meshfit.UsageError, match="'strategy.name'"):
        meshfit.default_config().strategy = {"nmae": "fsdp"}
    with pytest.raises(meshfit.UsageError, match="such as strategy.name"):
        meshfit.default_config().strategy = "fsdp"
    with pytest.raises(meshfit.UsageError, match="'steps'"):
        Small(ConfigDict({"stepz": 3}))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("batch_size", 0, "batch_size=0 .* at least 1"),
        ("steps", 2.5, "steps=2.5 .* whole number"),
        ("steps", True, "steps=True"),
        ("microbatches", 33, "more than batch_size=32"),
        ("ema_decay", 1.0, "below 1"),
        ("precision", "bf16", "'bfloat16'"),
        ("optimizer.learning_rate", float("nan"), "learning_rate=nan"),
        ("optimizer.name", "AdamW", "Did you mean 'adamw'"),
        ("optimizer.options", {"momentum": 0.9}, "momentum is not an argument of optax.adam"),
        ("strategy.name", "fdsp", "Did you mean 'fsdp'"),
        ("strategy.devices", (7, 8), "device 8, but the ids here are 0, 1"),
        ("strategy.devices", (1, 1), "repeats a device"),
        ("strategy.memory", 16, "with its unit"),
        ("strategy.rules", ("kernel", "tensor"), "pair"),
        ("checkpoint.best", "loss", "Set workdir"),
    ],
)
def test_bad_values_are_refused_when_the_trainer_is_made(key, value, message):
    config = meshfit.default_config()
    config[key] = value
    with pytest.raises(meshfit.UsageError, match=message):
        Small(config)


def own_config():
    config = meshfit.default_config()
    config.model = {
        "width": 8,
        "rate": 0.5,
        "widths": (1, 2),
        "name": "a",
        "bias": True,
        "any": None,
    }
    return config


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("optimizer.learning_rate", "1e-3", 0.001),
        ("optimizer.learning_rate", "1", 1.0),
        ("steps", "10_000", 10000),
        ("steps", "1e4", 10000),
        ("seed", "007", 7),
        ("shuffle", "False", False),
        ("shuffle", "true", True),
        ("epochs", "None", None),
        ("workdir", "None", None),
        ("workdir", "2024", "2024"),
        ("workdir", "runs/a,b", "runs/a,b"),
        ("strategy.devices", "0,1", (0, 1)),
        ("strategy.devices", "[0, 1]", (0, 1)),
        ("strategy.devices", "3", (3,)),
        ("strategy.memory", "16GB", 16 * 10**9),
        ("strategy.memory", "1.5 GiB", 3 * 2**29),
        ("strategy.rules", "(('a', (None, 'tensor')),)", (("a", (None, "tensor")),)),
        ("freeze", "*,!*/lora", ("*", "!*/lora")),
        ("optimizer.options.b2", "0.95", 0.95),
        ("model.width", "1e3", 1000),
        ("model.rate", "1", 1.0),
        ("model.widths", "4", (4,)),
        ("model.name", "1,2", "1,2"),
        ("model.bias", "0", False),
        ("model.any", "relu", "relu"),
    ],
)
def test_overrides_read_as_people_type_them(key, text, expected):
    apply_override(config := own_config(), key, text)
    assert repr(config[key]) == repr(expected)


@pytest.mark.parametrize(
    ("key", "text", "message"),
    [
        ("steps", "10,000", "10_000"),
        ("optimizer.learning_rate", "0,001", "0.5"),
        ("steps", "10k", "whole number"),
        ("shuffle", "no", "True or False"),
        ("model.widht", "4", "Did you mean 'model.width'"),
        ("model.width", "wide", "must be a number"),
    ],
)
def test_an_unclear_override_names_the_cause(key, text, message):
    with pytest.raises(meshfit.UsageError, match=message):
        apply_override(own_config(), key, text)


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_saved_config_reloads(encoding, newline, tmp_path):
    config = own_config()
    config.update(trainer=Small, remat=(Small,), strategy={"rules": (("é", (None, "tensor")),)})
    config.data = {"act": jax.nn.gelu, "dtype": jnp.bfloat16, "dir": Path("a"), "list": [1, (2,)]}
    config.data.update(weights={1: 0.5}, kind=np.dtype("int8"))
    saved = stored.to_json(validate(config))
    (tmp_path / "config.json").write_text(
        json.dumps(saved, indent=1, ensure_ascii=False), encoding, newline=newline
    )
    loaded = validate(meshfit.load_config(tmp_path))
    assert (loaded.model, loaded.data, loaded.strategy) == (
        config.model,
        config.data,
        validate(config).strategy,
    )
    assert loaded.trainer == "small:Small" and not stored.differences(saved, stored.to_json(loaded))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'{"steps": 1,\n}', "line 2: not valid JSON"),
        ("a.json", b'{"steps": 1, "steps": 2}', "'steps' twice"),
        ("a.json", b'{"workdir": "\xe9"}', "Save it as UTF-8"),
        ("a.py", "x = 1".encode("utf-16"), "UTF-16"),
        ("a.py", b"x = 1", "no get_config"),
        ("a.py", b"def get_config(): pass", "return config"),
        ("a.yaml", b"", "give a .py file"),
    ],
)
def test_a_bad_config_file_names_the_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(meshfit.UsageError, match=message):
        meshfit.load_config(tmp_path / name)


def test_a_python_config_from_windows_takes_an_argument(tmp_path):
    source = "def get_config(n):\n    return {'steps': int(n)}\n"
    (tmp_path / "json.py").write_text(source, "utf-8-sig", newline="\r\n")
    assert meshfit.load_config(f"{tmp_path}/json.py:7").steps == 7
    assert importlib.import_module("json") is json


@pytest.mark.every_strategy
def test_each_strategy_has_a_preset(strategy):
    assert (
        importlib.import_module(f"meshfit.configs.{strategy}").get_config().strategy.name
        == strategy
    )


def test_an_argument_is_read_or_refused_by_name():
    assert repr(read_argument("pack: length", 8.0, whole(1))) == "8"
    with pytest.raises(meshfit.UsageError, match="^pack: length=0 must be a whole number of at"):
        read_argument("pack: length", 0, whole(1))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_config_keeps_its_own_keys_and_refuses_others(clone):
    config = meshfit.default_config()
    config.update(steps=7, model={"block": {"width": 3}}, optimizer={"options": {"b2": 0.9}})
    copied = clone(config)
    assert copied == config and copied.model.block is not config.model.block
    with pytest.raises(meshfit.UsageError, match="no key 'strategy.tenser'"):
        copied.strategy.tenser = 2


def test_whole_numbers_written_as_floats_are_whole():
    config = meshfit.default_config()
    config.update(trainer=Small, seed=1.0, steps=1e1, batch_size=8.0, checkpoint={"keep": 2.0})
    checked = validate(config)
    values = [checked[key] for key in ("seed", "steps", "batch_size", "checkpoint.keep")]
    assert list(map(repr, values)) == ["1", "10", "8", "2"]


def test_a_class_in_a_file_whose_name_is_no_identifier_is_found(tmp_path, monkeypatch):
    (tmp_path / "01-train.py").write_text("class Outer:\n    class Inner: pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert resolve("01-train:Outer.Inner", "trainer").__qualname__ == "Outer.Inner"
