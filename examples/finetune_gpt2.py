"""Fine-tunes distilgpt2 on the source of Python's standard library, under FSDP.

meshfit train --config examples/finetune_gpt2.py --cpu-devices 4         # every weight
meshfit train --config examples/finetune_gpt2.py:lora --cpu-devices 4    # adapters only
"""

import functools
import json
import sysconfig
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import meshfit


class Block(nnx.Module):
    def __init__(self, width, heads, rank, rngs):
        linear = nnx.Linear if not rank else functools.partial(nnx.LoRALinear, lora_rank=rank)
        self.heads = heads
        self.ln_1 = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
        self.attn = nnx.Dict(
            c_attn=linear(width, 3 * width, rngs=rngs), c_proj=linear(width, width, rngs=rngs)
        )
        self.ln_2 = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
        self.mlp = nnx.Dict(
            c_fc=linear(width, 4 * width, rngs=rngs), c_proj=linear(4 * width, width, rngs=rngs)
        )

    def __call__(self, x):
        qkv = self.attn.c_attn(self.ln_1(x)).reshape(*x.shape[:2], 3, self.heads, -1)
        attended = meshfit.layers.attention(*jnp.unstack(qkv, axis=2), causal=True)
        x = x + self.attn.c_proj(attended.reshape(x.shape))
        return x + self.mlp.c_proj(nnx.gelu(self.mlp.c_fc(self.ln_2(x))))


class GPT2(nnx.Module):
    """Its attributes are named as in the published weights."""

    def __init__(self, size, rank, rngs):
        width = size["n_embd"]
        self.wte = nnx.Embed(size["vocab_size"], width, rngs=rngs)
        self.wpe = nnx.Embed(size["n_positions"], width, rngs=rngs)
        self.h = nnx.List(Block(width, size["n_head"], rank, rngs) for _ in range(size["n_layer"]))
        self.ln_f = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)

    def __call__(self, tokens):
        x = self.wte(tokens) + self.wpe(np.arange(tokens.shape[1]))
        for block in self.h:
            x = block(x)
        return self.wte.attend(self.ln_f(x))


def rename(name):
    module, _, leaf = name.removeprefix("transformer.").rpartition(".")
    if leaf == "weight":
        leaf = "embedding" if module in ("wte", "wpe") else "scale" if "ln_" in module else "kernel"
    return f"{module}.{leaf}"


class FineTuning(meshfit.Trainer):
    def fetch(self, file):
        from huggingface_hub import hf_hub_download

        return hf_hub_download(self.config.model.name, file)

    def make_model(self, rngs):
        size = json.loads(Path(self.fetch("config.json")).read_bytes())
        return GPT2(size, self.config.model.lora_rank, rngs)

    def make_weights(self):
        weights = meshfit.read_weights(self.fetch("model.safetensors"))
        # What the file calls "attn.bias" is the causal mask.
        return {rename(name): x for name, x in weights.items() if not name.endswith(".attn.bias")}

    def make_data(self):
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(self.fetch("tokenizer.json")).compile()
        size = self.config.data.length + 1

        def windows(*names):
            files = (Path(sysconfig.get_path("stdlib"), f"{name}.py") for name in names)
            tokens = np.array(tokenizer.encode("".join(f.read_text("utf-8") for f in files)).ids)
            return tokens[: len(tokens) // size * size].reshape(-1, size)

        return {
            "train": windows("argparse", "dataclasses", "difflib", "inspect", "tarfile"),
            "test": windows("shutil")[100:132],
        }

    def loss(self, model, batch, ctx):
        return optax.softmax_cross_entropy_with_integer_labels(model(batch[:, :-1]), batch[:, 1:])


def get_config(kind="full"):
    config = meshfit.default_config()
    config.trainer = FineTuning
    config.workdir = f"runs/gpt2_{kind}"
    config.model = {"name": "distilbert/distilgpt2", "lora_rank": 0}
    config.data.length = 64
    config.strategy.name = "fsdp"
    config.batch_size = 8
    config.steps = 30
    config.log_every = config.eval_every = 10
    config.optimizer.learning_rate = 1e-4
    config.optimizer.clip_norm = 1.0
    if kind == "lora":
        config.model.lora_rank = 8
        config.freeze = ("*", "!*/lora")
        config.optimizer.learning_rate = 1e-3
    return config
