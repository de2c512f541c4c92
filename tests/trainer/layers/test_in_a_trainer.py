"""Both layers, under each way of splitting the work."""

import functools
import re

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from support import assert_close, configure, logged, make, plain_loop

from meshfit.cluster import hardware
from meshfit.layers import attention, cross_entropy
from meshfit.planning.compiling import lower_step

CLASSES, LENGTH = 2048, 130
RULES = (("q/kernel", (None, "tensor")), ("head/kernel", (None, "tensor")))
TOKENS = np.random.default_rng(0).integers(CLASSES, size=(14, LENGTH + 1), dtype=np.int32)
DATA = {"x": TOKENS[:, :-1], "y": TOKENS[:, 1:], "segments": np.sort(TOKENS[:, 1:] % 3, 1)}


class Decoder(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(CLASSES, 16, rngs=rngs)
        self.q, self.kv = nnx.Linear(16, 16, rngs=rngs), nnx.Linear(16, 16, rngs=rngs)
        self.head = nnx.Linear(16, CLASSES, rngs=rngs)

    def __call__(self, tokens, attend):
        x = self.embed(tokens)
        q, kv = (layer(x).reshape(*tokens.shape, 4, 4) for layer in (self.q, self.kv))
        return x + attend(q, kv[:, :, :2], kv[:, :, 2:]).reshape(x.shape)


# One function for all layouts, so that a trace kept for one would be found by the next.
@jax.jit
def attend(segments, q, k, v):
    return attention(q, k, v, causal=True, segments=segments)


def loss(model, batch, ctx):
    hidden = model(batch["x"], functools.partial(attend, batch["segments"]))
    return cross_entropy(model.head, hidden, batch["y"])


def decoder(strategy="jit", devices=4, **changes):
    changes = {"steps": 2, "batch_size": 7, "optimizer__learning_rate": 0.5, **changes}
    return make(configure(strategy, devices, **changes), Decoder, DATA, loss)


@functools.cache
def reference():
    def plain(model, batch):
        mask = batch["segments"][:, None, :, None] == batch["segments"][:, None, None]
        attend = functools.partial(jax.nn.dot_product_attention, mask=mask, is_causal=True)
        logits = model.head(model(batch["x"], attend))
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()

    return plain_loop(Decoder(nnx.Rngs(0)), DATA, plain, 7, 2, optax.sgd(0.5))


@pytest.mark.parametrize(
    "strategy, devices, changes",
    [
        ("pmap", 4, {}),
        ("zero1", 3, {"microbatches": 2}),
        (
            "fsdp",
            4,
            {"strategy__tensor": 2, "remat": ("Decoder", "Linear"), "remat_policy": "matmuls"},
        ),
        ("jit", 8, {"strategy__tensor": 4}),  # Wider than the key heads.
        ("fsdp", 8, {"strategy__tensor": 8}),  # Wider than the query heads.
    ],
)
def test_they_learn_what_the_plain_forms_learn(strategy, devices, changes):
    trainer = decoder(strategy, devices, strategy__rules=RULES, **changes)
    trainer.fit()
    assert_close(trainer.state.params, reference())


def test_a_sharded_head_is_gathered_once_and_no_row_leaves_its_device():
    trainer = decoder("fsdp", batch_size=8, precision="bfloat16")
    engine = trainer._engine
    text = lower_step(engine.program, engine.example(), 1).compile().as_text()
    gathers = [line for line in text.splitlines() if " all-gather(" in line]
    assert [line for line in gathers if f"[16,{CLASSES}]" in line]
    assert not [line for line in gathers if "while/body" in line]
    assert not re.search(r" (all-to-all|collective-permute)\(.*(while/body|shard_map)", text)


def test_utilisation_counts_their_work_and_the_start_names_the_kernel(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setitem(hardware._PEAK_FLOPS, "cpu", 1e3)
    decoder(devices=1, workdir=tmp_path).fit()
    assert re.search("attention +blockwise in plain XLA, since a CPU", capsys.readouterr().out)
    (line,) = logged(tmp_path)
    per_token = 2 * 16 * (16 + 16 + CLASSES) + 2 * 2 * LENGTH * 16 / 2  # Causal: half.
    flops = line["mfu"] * 1e3 / line["examples_per_second"]
    assert flops == pytest.approx(3 * LENGTH * per_token, rel=0.005)
