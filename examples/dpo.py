"""Direct preference optimisation of SmolLM2, against a frozen copy, on model-written pairs.

meshfit train  --config examples/dpo.py
meshfit export --config examples/dpo.py --format hub --out runs/my_smollm2    # The policy alone.
"""

import json
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from transformers import AutoTokenizer

import meshfit


class Dpo(meshfit.Trainer):
    def make_model(self, rngs):
        name = self.config.model.name
        return nnx.Dict(
            policy=meshfit.from_hub(name, rngs=rngs), reference=meshfit.from_hub(name, rngs=rngs)
        )

    def make_data(self):
        options, tokenizer = self.config.data, AutoTokenizer.from_pretrained(self.config.model.name)

        def pair(row):
            worse = [*row["messages"][:-1], {"role": "assistant", "content": row["rejected"]}]
            both = meshfit.data.chat([row, {"messages": worse}], tokenizer)
            # Packed alone, a conversation is checked against the length, and padded to it.
            padded = [meshfit.data.pack([both[i]], options.length)[0] for i in (0, 1)]
            return jax.tree.map(lambda *fields: np.stack(fields), *padded)

        lines = Path(options.file).read_bytes().splitlines()
        pairs = [pair(json.loads(line)) for line in lines if line.strip()]
        return {"train": pairs[12:], "test": pairs[:12]}

    def loss(self, model, batch, ctx):
        rows = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), batch)
        gains = (model.reference.losses(rows) - model.policy.losses(rows)) * rows["weights"]
        chosen, rejected = gains.sum(-1).reshape(-1, 2).T
        margin = self.config.model.beta * (chosen - rejected)
        return {"loss": -nnx.log_sigmoid(margin), "margin": margin, "accuracy": margin > 0}


def get_config():
    config = meshfit.default_config()
    config.update(trainer=Dpo, workdir="runs/dpo", batch_size=4, steps=10, freeze=("reference",))
    config.update(log_every=5, eval_every=5)
    config.model = {"name": "HuggingFaceTB/SmolLM2-135M-Instruct", "beta": 0.1}
    config.data = {"file": str(Path(__file__).with_name("conversations.jsonl")), "length": 80}
    config.lora.rank = 8
    config.optimizer.learning_rate = 2e-4
    return config
