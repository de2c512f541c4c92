"""A tiny published model that needs no PyTorch, and a trainer for any decoder."""

import json
import string

import numpy as np
import safetensors.numpy
from support import configure, make

import meshfit

SIZES = {
    "vocab_size": 48,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
TOKENS = np.random.default_rng(0).integers(0, 48, (8, 13))
TEXT = {"inputs": TOKENS[:, :-1], "targets": TOKENS[:, 1:]}
CHATML = (
    "{% for m in messages %}<go>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<go>assistant\n{% endif %}"
)


def tokenizer(template=CHATML, merges=()):
    import tokenizers
    import transformers

    letters = [*string.printable, *map("".join, merges)]
    model = tokenizers.models.BPE({x: i for i, x in enumerate(letters)}, list(merges))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(model),
        bos_token="<go>",
        eos_token="<end>",
        chat_template=template,
    )


def tiny_weights(seed=0):
    layer = {"input_layernorm": (16,), "post_attention_layernorm": (16,)}
    layer |= {f"self_attn.{n}_proj": (16 if n in "qo" else 8, 16) for n in "qkvo"}
    layer |= {"mlp.gate_proj": (24, 16), "mlp.up_proj": (24, 16), "mlp.down_proj": (16, 24)}
    shapes = {f"model.layers.{i}.{n}": shape for i in range(2) for n, shape in layer.items()}
    shapes |= {"model.embed_tokens": (48, 16), "model.norm": (16,), "lm_head": (48, 16)}
    rng = np.random.default_rng(seed)
    return {f"{n}.weight": rng.normal(0, 0.4, s).astype("float32") for n, s in shapes.items()}


def tiny_llama(folder, weights=None, **fields):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **SIZES, **fields}))
    safetensors.numpy.save_file(weights or tiny_weights(), folder / "model.safetensors")
    return folder


def next_token(model, batch, ctx):
    return model.losses(batch)


def tuner(name, strategy="jit", devices=1, *, model=None, loss=next_token, data=TEXT, **changes):
    changes = {"batch_size": 8, "steps": 3, "optimizer__learning_rate": 0.1, **changes}
    changes.setdefault("steps_per_call", 1)  # Which is quicker to compile.
    model = model or (lambda rngs: meshfit.from_hub(name, rngs=rngs))
    return make(configure(strategy, devices, **changes), model, data, loss)


def export(trainer, out, kind="safetensors", **options):
    trainer.export(out, kind, **options)
    return out
