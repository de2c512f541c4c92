"""A run keeps what it needs of the model that it began from, and its exports are right by it."""

import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
from decoders import TEXT, export, tiny_llama, tiny_weights, tuner
from flax import nnx
from support import assert_close, assert_same, contents

import meshfit
from meshfit import UsageError

pytestmark = pytest.mark.slow
TEMPLATE = "chat_template.jinja"
LORA = {"lora": {"rank": 2, "targets": ("lm_head",)}, "steps": 1, "optimizer__learning_rate": 10.0}


def publish(folder, seed=0, **fields):
    (tiny_llama(folder, tiny_weights(seed), **fields) / TEMPLATE).write_text("The base's")
    return folder


def logits(model):
    return np.asarray(nnx.jit(lambda m: m(TEXT["inputs"]))(model))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("origins")
    (trainer := tuner(publish(root / "base"), workdir=root / "run", **LORA)).fit()
    return root, trainer, logits(trainer.model)


@pytest.fixture
def base(trained):
    yield (folder := trained[0] / "base")
    publish(folder)


@pytest.fixture
def trainer(trained, base):
    """The trained run, as a later process finds it."""
    return tuner(base, workdir=trained[0] / "run", **LORA)


def head_of(trainer):
    head = jax.device_get(trainer.state.params["lm_head"])
    assert np.abs(head["lora_b"]).max() > 1e-3
    return (tiny_weights()["lm_head.weight"].T + head["lora_a"] @ head["lora_b"]).T


def test_edits_to_the_base_folder_change_nothing_but_refuse_an_adapter(trained, base, tmp_path):
    for seed, fields, differing in [(0, {"rope_theta": 10.0}, "config.json"), (1, {}, "embed")]:
        publish(base, seed, **fields)
        trainer = tuner(base, workdir=trained[0] / "run", **LORA)
        assert_close(logits(trainer.model), trained[2])
        with pytest.raises(UsageError, match=f"not what it was trained on.*{differing}"):
            export(trainer, tmp_path / "out", "adapter")
    assert contents(tmp_path) == {}


def test_a_fork_outlives_the_base_folder_and_its_parent(trained, base, tmp_path):
    config = json.loads((base / "config.json").read_text())
    shutil.rmtree(base)
    parent = shutil.copytree(trained[0] / "run", tmp_path / "parent")
    tuner(base, workdir=tmp_path / "fork", resume_from=str(parent), **LORA).fit()
    shutil.rmtree(parent)
    out = export(tuner(base, workdir=tmp_path / "fork", **LORA), tmp_path / "out", "hub")
    expected = tiny_weights() | {"lm_head.weight": head_of(trained[1])}
    assert_close(safetensors.numpy.load_file(out / "model.safetensors"), expected)
    assert config.items() <= json.loads((out / "config.json").read_text()).items()
    assert (out / TEMPLATE).read_text() == "The base's"


def test_a_lost_copy_of_the_config_is_not_replaced_by_another(trained, base, tmp_path, monkeypatch):
    run = shutil.copytree(trained[0] / "run", tmp_path / "run")
    shutil.rmtree(run / "origins")
    assert tuner(base, workdir=run, **LORA).step == 1
    # As in a later process. This one has a copy of its own, from when it trained.
    monkeypatch.setattr("meshfit.weights.origins._scratch", lambda: tmp_path / "empty")
    publish(base, rope_theta=10.0)
    with pytest.raises(UsageError, match="copy of config.json.*is missing or changed"):
        tuner(base, workdir=run, **LORA).step  # noqa: B018


def test_the_adapter_of_a_fork_names_the_weights_that_its_parent_began_from(base, tmp_path):
    other = publish(tmp_path / "other", seed=1)
    tuner(base, workdir=tmp_path / "a", init_from=str(other), **LORA).fit()
    (fork := tuner(base, workdir=tmp_path / "b", resume_from=str(tmp_path / "a"), **LORA)).fit()
    about = json.loads(
        (export(fork, tmp_path / "out", "adapter") / "adapter_config.json").read_text()
    )
    assert about["base_model_name_or_path"] == str(other)
    assert_same(fork.state.params["lm_head"]["kernel"], tiny_weights(1)["lm_head.weight"].T)


def test_an_export_spares_the_base_model(trainer, base):
    before = contents(base)
    for out, kind in [
        (base, "hub"),
        (base, "adapter"),
        (base / "model.safetensors", "safetensors"),
    ]:
        with pytest.raises(UsageError, match="is read by this run|is not this run's own"):
            export(trainer, out, kind)
    assert contents(base) == before


def test_a_second_export_keeps_an_edited_template_or_is_refused(trainer, tmp_path):
    out = export(trainer, tmp_path / "out", "hub")
    (out / TEMPLATE).write_text("Mine")
    (out / "README.md").write_text("My card")
    before = contents(out)
    with pytest.raises(UsageError, match=f"edited or added: {TEMPLATE}.*--overwrite"):
        export(trainer, out, "hub")
    assert contents(out) == before
    export(trainer, out, "hub", overwrite=True)
    assert [(out / x).read_text() for x in (TEMPLATE, "README.md")] == ["The base's", "My card"]


def test_an_older_file_of_weights_never_ends_up_in_a_new_export(trainer, tmp_path):
    out = export(trainer, tmp_path / "out", "adapter")
    tiny_llama(out, tiny_weights(7))  # As if the user had merged that adapter there.
    with pytest.raises(UsageError, match="edited or added: config.json, model.safetensors"):
        export(trainer, out, "hub")
    export(trainer, out, "hub", overwrite=True)
    assert_close(np.asarray(meshfit.read_weights(out)["lm_head.weight"]), head_of(trainer))
    assert not list(out.glob("adapter*"))


def test_overwriting_another_model_takes_its_tokenizer_along_and_no_other_file(
    trainer, tmp_path, capsys
):
    out = publish(tmp_path / "out", seed=3)
    for name in ("added_tokens.json", "value_head.safetensors"):
        (out / name).write_text("Theirs")
    export(trainer, out, "hub", overwrite=True)
    assert "with the model that it held: added_tokens.json." in capsys.readouterr().err
    export(trainer, out, "hub")
    assert (out / "value_head.safetensors").read_text() == "Theirs"
    assert not (out / "added_tokens.json").exists()


def test_a_resume_takes_a_copy_of_its_base_and_refuses_other_weights(trained, tmp_path):
    run, longer = shutil.copytree(trained[0] / "run", tmp_path / "run"), LORA | {"steps": 2}
    with pytest.raises(
        UsageError, match="began from .*base, but the model is now .*other.*new workdir"
    ):
        tuner(publish(tmp_path / "other", seed=1), workdir=run, **longer).fit()
    (trainer := tuner(publish(tmp_path / "copy", rope_theta=10.0), workdir=run, **longer)).fit()
    assert trainer.step == 2


def test_an_adapter_that_goes_on_from_another_names_the_same_base(trained, base, tmp_path):
    (trainer := tuner(base, init_from=str(trained[0] / "run"), **LORA)).fit()
    about = (export(trainer, tmp_path / "out", "adapter") / "adapter_config.json").read_text()
    assert json.loads(about)["base_model_name_or_path"] == str(base)
