"""Fine-tunes distilgpt2 on the source of Python's standard library, under FSDP.

meshfit train --config examples/finetune_gpt2.py --cpu-devices 4         # every weight
meshfit train --config examples/finetune_gpt2.py:lora --cpu-devices 4    # adapters only
meshfit export --config examples/finetune_gpt2.py:lora --format hub --out runs/my_gpt2

This is the way in and out for a family that meshfit.from_hub does not have.
"""

import sysconfig
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from transformers import AutoConfig, AutoTokenizer

import meshfit

NAME = "distilbert/distilgpt2"


class Block(nnx.Module):
    def __init__(self, width, heads, rngs):
        self.heads = heads
        self.norm1 = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
        self.qkv = nnx.Linear(width, 3 * width, rngs=rngs)
        self.out = nnx.Linear(width, width, rngs=rngs)
        self.norm2 = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x):
        qkv = self.qkv(self.norm1(x)).reshape(*x.shape[:2], 3, self.heads, -1)
        attended = meshfit.layers.attention(*jnp.unstack(qkv, axis=2), causal=True)
        x = x + self.out(attended.reshape(x.shape))
        return x + self.down(nnx.gelu(self.up(self.norm2(x))))


class GPT2(nnx.Module):
    def __init__(self, size, rngs):
        self.tokens = nnx.Embed(size.vocab_size, size.n_embd, rngs=rngs)
        self.positions = nnx.Embed(size.n_positions, size.n_embd, rngs=rngs)
        self.blocks = meshfit.layers.Stack(
            lambda rngs: Block(size.n_embd, size.n_head, rngs), size.n_layer, rngs=rngs
        )
        self.norm = nnx.LayerNorm(size.n_embd, epsilon=1e-5, rngs=rngs)

    def __call__(self, tokens):
        x = self.tokens(tokens) + self.positions(np.arange(tokens.shape[1]))
        return self.tokens.attend(self.norm(self.blocks(x)))


class FineTuning(meshfit.Trainer):
    def make_model(self, rngs):
        return GPT2(AutoConfig.from_pretrained(NAME), rngs)

    def weight_names(self):
        modules = {
            "norm": "ln_f",
            "blocks/{i}/norm1": "h.{i}.ln_1",
            "blocks/{i}/norm2": "h.{i}.ln_2",
        }
        modules |= {"blocks/{i}/qkv": "h.{i}.attn.c_attn", "blocks/{i}/out": "h.{i}.attn.c_proj"}
        modules |= {"blocks/{i}/up": "h.{i}.mlp.c_fc", "blocks/{i}/down": "h.{i}.mlp.c_proj"}
        names = {"tokens/embedding": "wte.weight", "positions/embedding": "wpe.weight"}
        for ours, theirs in modules.items():
            # GPT-2 keeps its matrices as Flax does. Those of a torch.nn.Linear would end in ".T".
            names[f"{ours}/{'scale' if 'norm' in ours else 'kernel'}"] = f"{theirs}.weight"
            names[f"{ours}/bias"] = f"{theirs}.bias"
        return {ours: f"transformer.{theirs}" for ours, theirs in names.items()}

    def make_data(self):
        tokenizer = AutoTokenizer.from_pretrained(NAME)
        size = self.config.data.length + 1

        def windows(*names):
            files = (Path(sysconfig.get_path("stdlib"), f"{name}.py") for name in names)
            text = "".join(file.read_text("utf-8") for file in files)
            tokens = np.array(tokenizer.encode(text, verbose=False))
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
    config.init_from = f"hf://{NAME}"
    config.data.length = 64
    config.strategy.name = "fsdp"
    config.batch_size = 8
    config.steps = 30
    config.log_every = config.eval_every = 10
    config.optimizer.learning_rate = 1e-4
    config.optimizer.clip_norm = 1.0
    if kind == "lora":
        config.lora.rank = 8
        config.optimizer.learning_rate = 1e-3
    return config
