"""A published decoder under each layout, against one device. Only with --every-arrangement."""

import json
import sys

import numpy as np
import pytest
from decoders import TEXT, TOKENS, export, tiny_llama, tuner
from support import ROOT, assert_close, command, run

import meshfit

pytestmark = [
    pytest.mark.libraries,
    pytest.mark.skipif("not config.getoption('every_arrangement')"),
]

PROMPTS = [TOKENS[0, :2].tolist(), TOKENS.ravel()[:40].tolist(), TOKENS[1].tolist()]
ROWS = meshfit.data.pack(
    [{n: x[i % 8, : 2 + i % 9] for n, x in TEXT.items()} for i in range(40)], 12
)
LAYOUTS = {
    "pmap": ("pmap", 3, {"microbatches": 2}),
    "zero1": ("zero1", 4, {"offload": ("optimizer",)}),
    "hybrid": ("fsdp", 4, {"strategy__replicas": 2, "remat": "DecoderBlock"}),
    "more tensor than key heads": ("jit", 4, {"strategy__tensor": 4}),
    "more tensor than heads": ("jit", 8, {"strategy__tensor": 8}),
    "three axes": (
        "fsdp",
        8,
        {"strategy__tensor": 2, "strategy__sequence": 2, "strategy__stages": 2, "microbatches": 2},
    ),
}


def results(folder, out, *layout, **options):
    def loss(model, batch, ctx):
        return meshfit.Mean(model.losses(batch), batch["segments"] > 0)

    lora = {"rank": 2, "train": ("embed_tokens", "*norm")}
    trainer = tuner(folder, *layout, data=ROWS, loss=loss, lora=lora, steps_per_call=1, **options)
    trainer.fit()
    export(trainer, out, "hub")
    return [trainer.model.generate(PROMPTS, 12, temperature=t, stop=()) for t in (0, 1)]


def weights(out):
    return {name: np.asarray(array) for name, array in meshfit.read_weights(out).items()}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder, out = tiny_llama(tmp_path_factory.mktemp("llama")), tmp_path_factory.mktemp("out")
    return folder, results(folder, out), weights(out)


@pytest.mark.parametrize("strategy, devices, options", LAYOUTS.values(), ids=LAYOUTS)
def test_a_layout_learns_generates_and_exports_the_same(
    alone, strategy, devices, options, tmp_path
):
    assert results(alone[0], tmp_path, strategy, devices, **options) == alone[1]
    assert_close(weights(tmp_path), alone[2])


ON_HOSTS = """
import sys, meshfit
meshfit.initialize()
from test_every_layout import results
print("tokens", results(*sys.argv[1:], "fsdp", (), strategy__tensor=2))
"""


def test_so_do_two_hosts(alone, tmp_path):
    program = [sys.executable, "-c", ON_HOSTS, alone[0], tmp_path]
    words = command("launch", "--processes", 2, "--cpu-devices", 2, "--", *program)
    printed = run(words, env={"PYTHONPATH": f"{ROOT}/tests:{ROOT}/tests/libraries"}, timeout=500)
    assert printed.stdout.count(f"tokens {json.dumps(alone[1])}") == 2
    assert_close(weights(tmp_path), alone[2])
