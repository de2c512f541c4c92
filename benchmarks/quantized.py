"""What `quantize` saves and costs: an 8B model's compiled memory, and SmolLM2's held-out loss.

`memory` compiles for a card that is not there, and needs the plan-cuda extra. `loss` runs, and
needs the hub extra.
"""

import argparse
import json
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import compiled
import numpy as np

import meshfit

LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rope_theta": 500000.0,
}
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def adapted(name, tokens, pretrained=True, **changes):
    """A trainer of rank-16 adapters on a bfloat16 decoder, one row of `tokens` at a time."""
    text = {"inputs": tokens[:, :-1], "targets": tokens[:, 1:]}

    class Adapted(meshfit.Trainer):
        def make_model(self, rngs):
            return meshfit.from_hub(name, rngs=rngs, pretrained=pretrained, param_dtype="bfloat16")

        def make_data(self):
            return {"train": text, "validation": text}

        def loss(self, model, batch, ctx):
            return model.losses(batch)

    config = meshfit.default_config()
    config.update(batch_size=1, steps_per_call=1, lora={"rank": 16}, strategy={"name": "jit"})
    config.update(changes)
    return Adapted(config)


def llama(folder, length, size=LLAMA_3_8B, **changes):
    """Llama 3 8B's shape, in mixed precision and with activation checkpointing."""
    Path(folder, "config.json").write_text(json.dumps(size))
    changes = {"precision": "bfloat16", "remat": "DecoderBlock", **changes}
    return adapted(folder, np.zeros((8, length + 1), np.int32), pretrained=False, **changes)


def memory(topology):
    print(f"GiB on {topology}")
    for length, quantize, offload in [
        (2048, None, ()),
        (2048, "int8", ()),
        (2048, "nf4", ()),
        (32768, "nf4", ()),
        (32768, "nf4", ("activations",)),
    ]:
        with tempfile.TemporaryDirectory() as folder:
            trainer = llama(folder, length, quantize=quantize, offload=offload)
            estimate, peak = compiled.estimate_and_peak(trainer, topology)
        print(
            f"{length:,} tokens, {quantize=}, {offload=}: {peak / 2**30:.2f}; "
            f"estimate {estimate / peak:.2f} of it"
        )


def loss(_, rows=16, length=256):
    """On the start of several topics of Python's language reference. New adapters add nothing."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    encoded = (tokenizer.encode(text[: 10 * length]) for _, text in sorted(topics.items()))
    tokens = np.array([each[: length + 1] for each in encoded if len(each) > length][:rows])
    losses = {}
    for quantize in (None, "int8", "nf4"):
        trainer = adapted(SMOLLM2, tokens, quantize=quantize, batch_size=4)
        losses[quantize] = trainer.evaluate("validation")["loss"]
        print(f"{quantize=}: {losses[quantize]:.4f}, {losses[quantize] / losses[None]:.4f}")


def main():
    parts = {part.__name__: part for part in (memory, loss)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--topology", default="l4:1x1")
    arguments = parser.parse_args()
    parts[arguments.part](arguments.topology)


if __name__ == "__main__":
    main()
