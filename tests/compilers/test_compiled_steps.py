"""Steps compiled by the real compilers, for devices that are not there.

The TPU cases are added where the tpu extra is installed.
"""

import importlib.util
import json
import re

import compiled as steps
import pytest
from support import ROOT, command, run, sent

import meshfit
from meshfit.cluster.hardware import peak_flops
from meshfit.layers.kernels import TRITON_KERNEL
from meshfit.planning.compiling import compile_alone
from meshfit.planning.topologies import absent_devices, absent_memory

pytestmark = pytest.mark.compilers
H100 = "h100:1x8"
TOPOLOGIES = [H100, "v5e:2x4"] if importlib.util.find_spec("libtpu") else [H100]


def text_of(trainer, topology=H100):
    return compile_alone(steps.lowered_step(trainer, topology), "gpu").as_text()


def collectives(text, kind):
    return [line for line in text.splitlines() if re.search(rf" {kind}(-start)?\(", line)]


@pytest.mark.newer_jax
@pytest.mark.parametrize("topology", TOPOLOGIES)
@pytest.mark.parametrize("name", ["jit", "pmap", "fsdp"])
def test_the_peak_is_that_of_a_hand_written_step(name, topology):
    ours = steps.peak(steps.lowered_step(steps.wide(name), topology), topology)
    assert ours <= 1.05 * steps.peak(steps.lowered_by_hand(name, topology), topology)


@pytest.mark.newer_jax
@pytest.mark.parametrize("name", ["jit", "pmap", "fsdp"])
def test_nothing_makes_the_host_wait_for_a_gpu(name):
    text = text_of(steps.wide(name, 64, 2, steps_per_call=8, microbatches=2, skip_nonfinite=1))
    loops = [line for line in text.splitlines() if " while(" in line]
    assert loops and all("known_trip_count" in line for line in loops)
    assert " conditional(" not in text


@pytest.mark.newer_jax
def test_gradients_are_scattered_one_by_one_unless_the_user_says_otherwise(monkeypatch):
    text = text_of(steps.wide("fsdp", batch_size=2**16))
    assert len(collectives(text, "reduce-scatter")) == 4
    assert not collectives(text, "all-to-all") + collectives(text, "collective-permute")
    assert not [line for line in collectives(text, "all-reduce") if "4096" in line.split("(%")[0]]

    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_reduce_scatter_combine_threshold_bytes=999999999")
    text = text_of(steps.wide("fsdp", batch_size=2**16))
    assert len(collectives(text, "reduce-scatter")) < 4


def test_a_lone_compile_turns_shared_autotuning_off(tmp_path):
    lowered = steps.lowered_step(steps.wide("jit", 48, 1), H100)

    class Dumping:
        def compile(self, options):
            return lowered.compile(options | {"xla_dump_to": str(tmp_path)})

    compile_alone(Dumping(), "gpu")
    (settings,) = tmp_path.glob("*train_step.config.pbtxt")
    assert "xla_gpu_shard_autotuning: false" in settings.read_text()


@pytest.mark.skipif(not importlib.util.find_spec(TRITON_KERNEL), reason="cuDNN needs the card")
@pytest.mark.parametrize("name, tensor", [("pmap", 1), ("fsdp", 1), ("fsdp", 2)])
def test_each_gpu_gives_its_own_rows_and_heads_to_a_fused_kernel(name, tensor):
    size = {"vocabulary": 4096, "width": 256, "hidden": 512, "heads": 4, "layers": 2}
    layout = {"name": name, "tensor": tensor}
    changes = {"model": size, "data": {"length": 300}, "strategy": layout, "steps_per_call": 1}
    text = text_of(steps.example("llama", **changes))
    kernels = [line for line in text.splitlines() if "custom-call(" in line and "mha_" in line]
    assert kernels and all(f"bf16[{2 * tensor},384,{4 // tensor},64]" in line for line in kernels)
    # The head is gathered before the loop over chunks, and its gradient is summed after it.
    ends = text.partition("\nENTRY")[0]
    for kind in ("all-gather", "all-reduce", "reduce-scatter"):
        assert not [x for x in collectives(ends, kind) if f"[256,{4096 // tensor}]" in x]


@pytest.mark.parametrize("topology", TOPOLOGIES)
@pytest.mark.parametrize("name", ["digits", "language_model", "llama"])
def test_estimates_are_within_a_quarter(name, topology):
    estimate, peak = steps.estimate_and_peak(steps.example(name), topology)
    assert estimate == pytest.approx(peak, rel=0.25)


def test_the_large_llama_needs_at_most_26_gibibytes():
    estimate, peak = steps.estimate_and_peak(steps.example("llama", **steps.LARGE_LLAMA), H100)
    assert peak <= 26 * 2**30 and estimate == pytest.approx(peak, rel=0.25)


@pytest.mark.skipif("not config.getoption('every_arrangement')", reason="takes a minute")
@pytest.mark.parametrize("name, topology", [("llama:long", H100), ("llama:mixtral", "h100:2x8")])
def test_a_long_llama_and_mixtral_fit_what_jax_takes_of_a_card(name, topology):
    estimate, peak = steps.estimate_and_peak(steps.example(name), topology)
    assert peak <= 0.75 * 79 * 2**30 and estimate == pytest.approx(peak, rel=0.25)


@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_eight_devices_divide_the_experts_work(topology):
    alone, split = steps.expert_flops(topology)
    assert alone >= 4 * split > 0


def test_a_pipeline_with_offload_sends_no_weights_and_keeps_its_moments_on_the_host():
    size = {"vocabulary": 64, "width": 256, "hidden": 768, "heads": 4, "layers": 8}
    changes = {"model": size, "data": {"length": 48}, "microbatches": 4, "steps_per_call": 1}
    changes |= {"strategy": {"stages": 8}, "offload": ("activations", "optimizer")}
    step = compile_alone(steps.lowered_step(steps.example("llama", **changes), H100), "gpu")
    found = sent(step.as_text())
    assert any(kind == "collective-permute" and "4,48,256]" in shapes for kind, shapes in found)
    assert not [x for _, x in found if re.search(r"[\[,](256,256|256,768|768,256)\]", x)]
    usage, own = step.memory_analysis(), 4 * 256**2 + 3 * 256 * 768 + 2 * 64 * 256
    assert usage.host_argument_size_in_bytes == pytest.approx(2 * 4 * own, rel=0.01)
    assert usage.host_temp_size_in_bytes >= (4 + 8 - 1) * 4 * 48 * 256 * 2


@pytest.mark.parametrize("card, gigabytes", [("a100", 80), ("h200", 141), ("b200", 180)])
def test_each_card_compiles_attention(card, gigabytes):
    small = {"width": 128, "heads": 1, "layers": 1, "length": 128}
    trainer = steps.example("language_model", model=small, precision="bfloat16", batch_size=8)
    plan = meshfit.plan(trainer, topology=f"{card}:1x2")
    assert plan.best.source == "compiled" and card.upper() in plan.devices
    assert plan.memory == pytest.approx(gigabytes * 2**30, rel=0.02)


@pytest.mark.parametrize(
    "card, gigabytes", [("t4", 16), ("l4", 24), ("a10", 24), ("rtx4090", 24), ("a100-40", 40)]
)
def test_a_small_card_has_a_little_less_than_its_advertised_memory_and_a_peak(card, gigabytes):
    (device,) = absent_devices(f"{card}:1x1")
    assert 0.9 < absent_memory(device) / (gigabytes * 2**30) < 1 and peak_flops(device.device_kind)


def test_nf4_widens_a_layer_at_a_time_with_no_activation_checkpointing():
    trainer = steps.wide("jit", depth=8, quantize="nf4", lora={"rank": 1})
    # Half a byte for each value, and 4 for a block of 64. A widened kernel has 4 for each.
    stored, widened = 8 * 4096**2 * (1 / 2 + 4 / 64), 4 * 4096**2
    assert 0 < steps.peak(steps.lowered_step(trainer, "l4:1x1"), "l4:1x1") - stored < 2.5 * widened


def test_nodes_are_hosts():
    assert [device.process_index for device in absent_devices("h100:2x2")] == [0, 0, 1, 1]


def test_the_command_needs_no_setting_up_and_python_is_told_what_it_needs(monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS")
    words = command("plan", "--config", ROOT / "examples/diffusion.py", "--topology", "h100:2x8")
    rows = json.loads(run([*words, "--json"]).stdout)
    assert {row["replicas"] for row in rows} == {1, 2} and "GPU" in rows[0]["compiler"]
    code = "from meshfit.planning.topologies import *; absent_devices('h100:1x8')"
    assert "Set JAX_PLATFORMS=cpu" in run([words[0], "-c", code], status=1).stderr


@pytest.mark.skipif("not config.getoption('every_arrangement')", reason="takes a minute")
def test_a_replay_takes_about_the_memory_of_its_step():
    step, replay = steps.step_and_replay("fsdp")
    assert replay <= 1.15 * step
