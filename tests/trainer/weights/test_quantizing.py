"""Quantised weights: as they are read, in checkpoints, and in exports."""

import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
from decoders import TEXT, export, tiny_llama, tiny_weights, tuner
from flax import nnx
from quantizing import rounded
from support import assert_close, assert_same, mlp, regression, stored_state

import meshfit
from meshfit import trees

# From bitsandbytes 0.51 on a CPU: quantize_4bit(WEIGHT, blocksize=64, quant_type="nf4").
WEIGHT = np.sin(np.arange(256) ** 2).astype("f") * np.arange(1, 5, dtype="f").repeat(64)
ITS_SCALES = [0.9999908804893494, 1.9999887943267822, 2.9962313175201416, 3.9999992847442627]
ITS_BYTES = (
    "7e1c4600f12f22f0073a0f9f092901f45f65f10c140fef030e14ecdbddd84f00"
    "2cfb301fbe5ff1ff2fec71d170e4d5fe08514419c0fee204bfe020c00f11f008"
    "270fef020f4abef3ff4fed61e160f8e2ea1217006121be3e6f081c13ece8ff8e"
    "de41d160f8e1d8210a00b0135b0fdf010f7d6ff0ee0ff3fdf103bfc100f25eab"
)


def arrays(trainer):
    return {name: np.array(x) for name, x in trees.named(trainer.state.params).items()}


def starting_from(kernel, model, strategy="jit", devices=1, format="nf4", **changes):
    methods = {"make_weights": lambda: {"kernel": kernel}}
    return mlp(
        strategy, devices, model=model, methods=methods, freeze="kernel", quantize=format, **changes
    )


def test_nf4_has_the_bytes_and_scales_of_bitsandbytes():
    stored = arrays(starting_from(WEIGHT.reshape(2, 128).T, lambda r: nnx.Linear(128, 2, rngs=r)))
    assert stored["kernel/codes"].T.tobytes().hex() == ITS_BYTES
    assert stored["kernel/scales"].T.ravel().tolist() == ITS_SCALES


class Watched:
    def __init__(self, array):
        self.array, self.shape, self.reads = array, array.shape, []

    def __getitem__(self, index):
        self.reads.append(self.array[index].shape)
        return self.array[index]


@pytest.mark.parametrize("format", ["int8", "nf4"])
def test_each_device_reads_the_blocks_of_its_slice_a_layer_at_a_time(format):
    def stack(rngs):
        return meshfit.layers.Stack(lambda rngs: nnx.Linear(400, 8, rngs=rngs), 2, rngs=rngs)

    values = np.random.default_rng(0).normal(size=(2, 400, 8)).astype("float32")
    values[0, :64, 0] = 0
    trainer = starting_from(kernel := Watched(values), stack, "fsdp", 8, format)
    assert_close(trainer.model.kernel[...], rounded(values, format, layers=1))
    # The codes are split into 50 inputs, which touch two blocks at most. The scales go by output.
    assert all(
        layers == 1 and inputs * outputs <= 128 * 8 for layers, inputs, outputs in kernel.reads
    )
    assert_same(arrays(trainer), arrays(starting_from(values, stack, format=format)))


def test_creating_the_state_makes_no_whole_kernel_of_a_published_model(tmp_path):
    trainer = tuner(tiny_llama(tmp_path), lora__rank=2, quantize="nf4")
    program = trainer._engine.program
    read = {name: x for name, x in program.layout.model_arrays().items() if "lora" not in name}
    with_none, with_all = (program._creator().lower(given).as_text() for given in ({}, read))
    assert "<2x16x24xf32" in with_none and "<2x16x24xf32" not in with_all


def test_a_kernel_of_the_wrong_shape_is_refused():
    with pytest.raises(
        meshfit.UsageError, match=r"kernel is \(8, 16\) but the model has \(16, 8\)"
    ):
        arrays(starting_from(np.zeros((8, 16)), lambda rngs: nnx.Linear(16, 8, rngs=rngs)))


class Heads(nnx.Module):
    def __init__(self, rngs):
        self.up = nnx.LinearGeneral(16, (4, 36), rngs=rngs)
        self.down = nnx.LinearGeneral((4, 36), 8, axis=(-2, -1), rngs=rngs)

    def __call__(self, x):
        return self.down(self.up(x))


def heads(strategy="jit", devices=1, **changes):
    changes = {"lora__rank": 2, "steps": 1, "steps_per_call": 1, **changes}
    return mlp(strategy, devices, model=Heads, **changes)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    trainer = heads(quantize="nf4", workdir=str(tmp_path_factory.mktemp("run")))
    trainer.fit()
    return trainer


def test_a_resume_with_another_format_is_refused(run):
    for format in (None, "int8"):
        with pytest.raises(meshfit.UsageError, match=f"quantize: 'nf4' -> {format!r}"):
            heads(quantize=format, workdir=run.config.workdir, steps=2).fit()


def test_init_from_keeps_widens_or_quantises_a_runs_kernels(run):
    def started(format):
        return heads("fsdp", 4, quantize=format, init_from=run.config.workdir)

    assert_same(arrays(started("nf4")), arrays(run))
    values = rounded(arrays(heads())["down/kernel"], "nf4")
    assert_close(arrays(started(None))["down/kernel"], values)
    assert_close(started("int8").model.down.kernel[...], rounded(values, "int8"))


def test_a_damaged_kernel_is_found_though_it_is_never_placed(run):
    def damaged():
        weights = meshfit.read_weights(run.config.workdir)
        codes = weights["up/kernel/codes"]
        flipped = type(codes)(codes.shape, lambda index: codes[index] ^ 1, codes.checksum)
        return weights | {"up/kernel/codes": flipped}

    with pytest.raises(meshfit.UsageError, match="checksum of up/kernel is wrong"):
        arrays(heads(methods={"make_weights": damaged}))


@pytest.mark.slow
def test_stablehlo_holds_the_codes_and_safetensors_the_values(tmp_path):
    methods = {"outputs": lambda model, batch, ctx: model(batch["x"])}
    trainer, x = heads(quantize="nf4", methods=methods), regression(3)["x"]
    file = export(trainer, tmp_path / "model", "stablehlo", dtype="bfloat16")
    assert_close(jax.export.deserialize(file.read_bytes()).call({"x": x}), trainer.model(x))
    file = export(trainer, tmp_path / "model.safetensors")
    values = rounded(arrays(heads())["up/kernel"], "nf4", outputs=2)
    assert_close(safetensors.numpy.load_file(file)["up/kernel"], values)
    assert_same(arrays(heads(quantize="nf4", init_from=str(file))), arrays(trainer))


def rounded_weights(format):
    weights = tiny_weights()
    return weights | {n: rounded(x.T, format).T.copy() for n, x in weights.items() if "proj" in n}


@pytest.mark.slow
def test_a_decoder_stores_its_codes_once_and_can_make_them_again(tmp_path, small_frozen):
    def start(*layout, base=tmp_path / "base", **changes):
        options = {"lora__rank": 2, "quantize": "nf4", "workdir": str(tmp_path / "run")}
        return tuner(base, *layout, **options | changes)

    tiny_llama(tmp_path / "base")
    (first := start("fsdp", 2, steps=1)).fit()
    assert "kernel" not in stored_state(tmp_path / "run")["params"]["layers"]["mlp"]["up_proj"]
    with pytest.raises(meshfit.UsageError, match="quantize: 'nf4' -> 'int8'"):
        start(steps=2, quantize="int8").fit()
    merged = tiny_weights() | {"model.layers.1.mlp.up_proj.weight": np.ones((24, 16), "float32")}
    with pytest.raises(
        meshfit.UsageError, match="other weights, such as layers/mlp/up_proj/kernel"
    ):
        start(steps=2, base=tiny_llama(tmp_path / "merged", merged)).fit()
    (frozen,) = (tmp_path / "run/checkpoints").glob("frozen-*")
    shutil.rmtree(frozen)
    with pytest.warns(UserWarning, match="Using the starting weights, which match"):
        assert_same(arrays(resumed := start(steps=2)), arrays(first))

    weights = rounded_weights("nf4")
    for name, stacked in arrays(first).items():
        if name.endswith("lora_a"):
            layer = name.removeprefix("layers/").removesuffix("/lora_a").replace("/", ".")
            for i, change in enumerate(stacked @ arrays(first)[name[:-1] + "b"]):
                weights[f"model.layers.{i}.{layer}.weight"] += change.T
    plain, prompts = tuner(tiny_llama(tmp_path / "plain", weights)), [[1, 2, 3], [4]]
    assert resumed.model.generate(prompts, 6) == plain.model.generate(prompts, 6)


@pytest.mark.libraries
def test_transformers_and_peft_get_the_model_that_was_trained(tmp_path):
    import peft
    import torch
    import transformers

    def load(folder):
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")

    base = tiny_llama(tmp_path / "base")
    trainer = tuner(base, "fsdp", 2, lora__rank=2, quantize="int8", steps=1)
    trainer.fit()
    logits = np.asarray(nnx.jit(lambda model: model(TEXT["inputs"]))(trainer.model))
    adapter = export(trainer, tmp_path / "adapter", "adapter")
    record = json.loads((adapter / "adapter_config.json").read_text())["quantization"]
    assert (record["format"], record["block_size"]) == ("int8", 64)
    assert record["modules"] == sorted(n[: -len(".weight")] for n in tiny_weights() if "proj" in n)
    quantized = load(tiny_llama(tmp_path / "rounded", rounded_weights("int8")))
    with pytest.warns(UserWarning, match="quantization"):
        adapted = peft.PeftModel.from_pretrained(quantized, adapter)
    for model in (adapted, load(export(trainer, tmp_path / "hub", "hub"))):
        assert_close(model(torch.tensor(TEXT["inputs"])).logits.detach().numpy(), logits, 1e-4)

    changed = {"model.layers.1.mlp.up_proj.weight": np.ones((24, 16), "float32")}
    tiny_llama(base, tiny_weights() | changed)
    with pytest.raises(meshfit.UsageError, match="differs in layers/mlp/up_proj/kernel"):
        export(trainer, tmp_path / "again", "adapter")
