"""`config.lora` on users' own models. The reference merges each adapter into its kernel."""

import contextlib
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from decoders import tiny_llama, tiny_weights, tuner
from flax import linen as nn
from flax import nnx
from support import MLP, assert_close, assert_same, configure, make, mlp, regression, squared_error

import meshfit
from meshfit import trees

DATA = regression(16)


class Attending(nnx.Module):
    def __init__(self, rngs):
        self.mix = nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs)
        self.stack = meshfit.layers.Stack(lambda rngs: nnx.Linear(16, 16, rngs=rngs), 2, rngs=rngs)
        self.head = nnx.Linear(16, 8, rngs=rngs)

    def __call__(self, x):
        return self.head(self.stack(self.mix(x.reshape(-1, 4, 4)).reshape(x.shape)))


class Step(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.tanh(nn.Dense(16)(x)), None


class Scanned(nn.Module):
    @nn.compact
    def __call__(self, x):
        steps = nn.scan(Step, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
        x = nn.DenseGeneral((2, 8), name="wide")(steps(name="steps")(x, None)[0])
        return nn.DenseGeneral(8, (-2, -1), name="head")(x)


def scanned(rngs):
    return meshfit.from_linen(Scanned(), DATA["x"][:1], rngs=rngs)


def arrays(trainer):
    return {name: np.array(x) for name, x in trees.named(trainer.state.params).items()}


def reference(model, start, trained, scale, steps):
    graph, state, rest = nnx.split(nnx.eval_shape(lambda: model(nnx.Rngs(0))), nnx.Param, ...)
    rest = jax.tree.map(lambda x: jax.random.key(0) if trees.is_key(x) else jnp.uint32(0), rest)

    def loss(own):
        now, merged = start | own, []
        for path, _ in nnx.to_flat_state(state):
            value, layer = now[trees.path_of(*path)], trees.path_of(*path[:-1])
            if path[-1] == "kernel" and f"{layer}/lora_a" in now:
                layers = value.shape[: layer.startswith(("stack", "steps"))]
                a = now[f"{layer}/lora_a"].reshape(*layers, -1, 3)
                value += scale * (a @ now[f"{layer}/lora_b"].reshape(*layers, 3, -1)).reshape(
                    value.shape
                )
            merged.append(value)
        plain = nnx.merge(
            graph, jax.tree.unflatten(jax.tree.structure(state), merged), rest, copy=True
        )
        return squared_error(plain, DATA, None).mean()

    step = jax.jit(lambda own: jax.tree.map(lambda x, g: x - 0.1 * g, own, jax.grad(loss)(own)))
    own = {name: start[name] for name in trained}
    for _ in range(steps):
        own = step(own)
    return start | own


@pytest.mark.parametrize(
    "model, layers, options",
    [
        (Attending, 5, {"strategy": "fsdp", "remat": "Linear"}),
        (scanned, 2, {"strategy": "pmap", "microbatches": 2}),
    ],
    ids=["nnx", "linen"],
)
def test_adapters_learn_as_a_change_to_the_kernel_would(model, layers, options):
    lora = {"rank": 3, "alpha": 6, "targets": ("*", "!head"), "train": ("head/bias",)}
    if model is scanned:
        lora["targets"] = ("steps", "head")
    options = options | {"steps": 3, "optimizer__options": {}, "lora": lora}
    trainer = mlp(devices=2, model=model, data=DATA, **options)
    start = arrays(trainer)
    trained = [name for name in start if "lora" in name or name == "head/bias"]
    assert len(trained) == 2 * layers + 1
    trainer.fit()
    end = arrays(trainer)
    assert_close(end, reference(model, start, trained, 2, 3))
    assert {name for name in start if (start[name] != end[name]).any()} == set(trained)


def test_frozen_weights_have_no_optimizer_state_and_may_be_bfloat16():
    def model(rngs):
        return MLP(rngs, param_dtype=jnp.bfloat16)

    trainer = mlp(model=model, lora__rank=2)
    layout = trainer._engine.program.layout
    moments = [x for x in jax.tree.leaves(layout.opt_state[1]) if x.ndim]
    assert sorted(x.shape for x in moments) == [(2, 8), (2, 32), (16, 2), (32, 2)]
    assert {str(x.dtype) for x in moments} == {"float32"}
    assert layout.params["up"]["kernel"].dtype == jnp.bfloat16


def test_phases_and_groups_choose_among_the_adapters(tmp_path):
    config = configure(devices=1, batch_size=16, lora__rank=2, steps=2, workdir=tmp_path)
    config.optimizer.groups = (("*/lora_a", {"learning_rate_scale": 0}),)

    class Phased(meshfit.Trainer):
        def make_model(self, rngs):
            return MLP(rngs)

        def make_data(self):
            return {"train": DATA}

        def make_phases(self):
            first = meshfit.Phase(squared_error, trains=("up",))
            return {"first": first, "second": meshfit.Phase(squared_error, ("down",), every=3)}

    start = arrays(trainer := Phased(config))
    trainer.fit()
    end = arrays(trainer)
    assert [name for name in start if (start[name] != end[name]).any()] == ["up/lora_b"]

    assert_same(arrays(mlp(devices=1, init_from=str(tmp_path), lora__rank=2)), end)
    with pytest.raises(meshfit.UsageError, match="adapters that this model lacks"):
        arrays(mlp(devices=1, init_from=str(tmp_path)))


def test_new_adapters_are_not_reported_as_missing_weights(tmp_path, capsys):
    mlp(devices=1, workdir=str(tmp_path), steps=1).fit()
    capsys.readouterr()
    arrays(mlp(devices=1, init_from=str(tmp_path), lora__rank=2))
    said = "".join(capsys.readouterr())
    # Two layers, each with a kernel and a bias, and two halves of an adapter.
    assert "4 of the model's 4 arrays, and 4 new ones for adapters" in said
    assert "Missing" not in said


class OwnProduct(nnx.Linear):
    def __call__(self, x):
        return x @ self.kernel[...]


@pytest.mark.parametrize(
    "model, lora, message",
    [
        (MLP, {"targets": ("up", "dwon")}, "lora.targets: 'dwon' matches no linear layer"),
        (MLP, {"train": ("norm",)}, "lora.train: 'norm' matches no parameter"),
        (lambda rngs: nnx.LayerNorm(16, rngs=rngs), {}, "finds no linear layer"),
        (lambda rngs: OwnProduct(16, 8, rngs=rngs), {}, "OwnProduct multiplies by its kernel"),
    ],
)
def test_what_cannot_be_adapted_is_refused(model, lora, message):
    with pytest.raises(meshfit.UsageError, match=message):
        config = configure(devices=1, lora={"rank": 2, **lora})
        meshfit.plan(make(config, model, DATA, squared_error))


def stacked_or_scanned(kind):
    if kind == "linen":
        return lambda rngs: meshfit.from_linen(Scanned(), DATA["x"][:1], rngs=rngs)
    return Attending


@pytest.mark.parametrize("kind", ["nnx", "linen"])
def test_dropout_reaches_the_adapters_in_training_alone(kind):
    def loss(model, batch, ctx):
        one, other = model(batch["x"]), model(batch["x"])
        return {"loss": (one - 3) ** 2, "spread": jnp.abs(one - other)}

    lora = {"rank": 2, "dropout": 0.5}
    config = configure("jit", 1, steps=2, log_every=1, steps_per_call=1, lora=lora)
    trainer = make(config, stacked_or_scanned(kind), DATA, loss)
    trainer.fit()
    first, second = (line["spread"] for line in trainer.history if line["split"] == "train")
    # At first the adapters add nothing, and the kernels' own inputs are never dropped.
    assert first == 0 == trainer.evaluate("train")["spread"] and second > 1e-4


@pytest.mark.parametrize(
    "outputs, changes, message",
    [
        (lambda m, x: x @ m.head.kernel[...], {}, "test_adapters.py:.* kernel of head directly"),
        (lambda m, x: m.head(x @ m.stack.kernel[...][1]), {"quantize": "int8"}, "kernel of stack"),
        (lambda m, x: x + m.stack.bias[0], {}, "does not depend on the adapters"),
        (lambda m, x: m.head(x), {"lora__targets": ("head", "stack")}, "the adapters of stack,"),
        (lambda m, x: m.head(x) + jnp.vdot(m.head.kernel[...], m.head.kernel[...]), {}, None),
    ],
)
def test_an_adapter_that_could_not_learn_is_refused(outputs, changes, message):
    config = configure("jit", 1, steps=1, steps_per_call=1, lora__rank=2, **changes)
    trainer = make(
        config, Attending, DATA, lambda model, batch, ctx: outputs(model, batch["x"]) ** 2
    )
    with pytest.raises(meshfit.UsageError, match=message) if message else contextlib.nullcontext():
        trainer.fit()
    assert trainer.step == (0 if message else 1)


def test_a_head_that_trained_outside_the_published_model_is_not_left_out(tmp_path):
    def model(rngs):
        return nnx.Dict(
            body=meshfit.from_hub(tiny_llama(tmp_path / "base"), rngs=rngs),
            score=nnx.Linear(16, 1, rngs=rngs),
        )

    trainer = tuner(None, model=model, lora={"rank": 2, "targets": "body", "train": "score"})
    for kind in ("hub", "adapter"):
        with pytest.raises(meshfit.UsageError, match="score/kernel trained.*--only body"):
            trainer.export(tmp_path / kind, kind)
    trainer.export(tmp_path / "hub", "hub", only="body")
    assert meshfit.read_weights(tmp_path / "hub").keys() == tiny_weights().keys()


def adapter_for_queries(folder):
    """As `peft` saves one. Returns what it adds to the first layer's kernel."""
    down, up = np.random.default_rng(0).normal(size=(2, 2, 16)).astype("f")
    name = "base_model.model.model.layers.0.self_attn.q_proj"
    arrays = {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up.T.copy()}
    folder.mkdir()
    safetensors.numpy.save_file(arrays, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "lora_alpha": 2}')
    return down.T @ up


@pytest.mark.parametrize("kind", ["adapter", "whole"])
def test_starting_weights_leave_another_published_model_alone(kind, tmp_path):
    student = tiny_llama(tmp_path / "student")
    teacher = tiny_llama(tmp_path / "teacher", tiny_weights(1))
    query = [tiny_weights(i)["model.layers.0.self_attn.q_proj.weight"].T for i in range(3)]
    if kind == "adapter":
        query[2] = query[0] + adapter_for_queries(tmp_path / kind)
    else:
        tiny_llama(tmp_path / kind, tiny_weights(2))

    def model(rngs):
        folders = {"student": student, "copy": student, "teacher": teacher}
        return nnx.Dict({name: meshfit.from_hub(x, rngs=rngs) for name, x in folders.items()})

    start = str(tmp_path / kind)
    found = arrays(tuner(None, model=model, init_from=start, freeze=("copy", "teacher")))
    for name, expected in {"student": query[2], "copy": query[2], "teacher": query[1]}.items():
        assert_close(found[f"{name}/layers/self_attn/q_proj/kernel"][0], expected)
    with pytest.raises(meshfit.UsageError, match="different published models"):
        arrays(tuner(None, model=model, init_from=start))


def test_a_students_adapter_is_exported_beside_a_teacher_of_another_size(tmp_path):
    student = tiny_llama(tmp_path / "student")
    teacher = tiny_llama(tmp_path / "teacher", num_hidden_layers=3)

    def model(rngs):
        larger = meshfit.from_hub(teacher, rngs=rngs, pretrained=False)
        return nnx.Dict(student=meshfit.from_hub(student, rngs=rngs), teacher=larger)

    tuner(None, model=model, lora__rank=2, freeze=("teacher",)).export(tmp_path / "out", "adapter")
    config = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(student)


def test_an_adapter_on_top_of_a_merged_one_is_not_exported_alone(tmp_path):
    adapter_for_queries(tmp_path / "first")
    trainer = tuner(tiny_llama(tmp_path / "base"), lora__rank=3, init_from=str(tmp_path / "first"))
    with pytest.raises(meshfit.UsageError, match="was merged.*--format hub"):
        trainer.export(tmp_path / "second", "adapter")


def test_an_adapter_with_dropout_trains_on_a_large_output_head(tmp_path):
    base = tiny_llama(tmp_path, vocab_size=2**14)

    def model(rngs):
        return meshfit.from_hub(base, rngs=rngs, pretrained=False)

    lora = {"rank": 2, "dropout": 0.5, "targets": "lm_head"}
    trainer = tuner(None, model=model, lora=lora, steps=1)
    trainer.fit()
    # Small random weights find all tokens about as likely.
    assert trainer.history[0]["loss"] == pytest.approx(np.log(2**14), abs=0.05)
    assert arrays(trainer)["lm_head/lora_b"].any()


def test_a_decoder_classifies_before_the_padding_of_a_mask_that_is_a_list(tmp_path):
    model = meshfit.from_hub(tiny_llama(tmp_path), rngs=nnx.Rngs(0), labels=2, pretrained=False)
    both = jax.jit(lambda model: (model([[4, 5, 6]], segments=[[1, 1, 0]]), model([[4, 5]])))
    assert_close(*both(model))
