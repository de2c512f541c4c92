"""Teaches SmolLM2 to give an answer and then a reason, from model-written conversations.

meshfit train  --config examples/chat.py    # Add --config.lora.rank=8 to train adapters only.
meshfit export --config runs/chat/config.json --format hub --out runs/my_smollm2
"""

import json
from pathlib import Path

from transformers import AutoTokenizer

import meshfit


class Chat(meshfit.Trainer):
    def make_model(self, rngs):
        return meshfit.from_hub(self.config.model.name, rngs=rngs)

    def make_data(self):
        options, tokenizer = self.config.data, AutoTokenizer.from_pretrained(self.config.model.name)
        lines = Path(options.file).read_bytes().splitlines()
        rows = [json.loads(line) for line in lines if line.strip()]
        return {
            split: meshfit.data.pack(meshfit.data.chat(part, tokenizer), options.length)
            for split, part in {"train": rows[12:], "test": rows[:12]}.items()
        }

    def loss(self, model, batch, ctx):
        return meshfit.Mean(model.losses(batch), batch["weights"])


def get_config():
    config = meshfit.default_config()
    config.update(trainer=Chat, workdir="runs/chat", batch_size=2, epochs=2)
    config.update(log_every=3, eval_every=3)
    config.model.name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config.data = {"file": str(Path(__file__).with_name("conversations.jsonl")), "length": 512}
    config.optimizer.update(learning_rate=2e-4, schedule="cosine", clip_norm=1.0)
    return config
