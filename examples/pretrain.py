"""Pre-trains SmolLM2's architecture on raw text: by default, Python's standard library.

meshfit train --config examples/pretrain.py --config.data.files='shards/*.txt'
"""

import sysconfig

import datasets
from transformers import AutoTokenizer

import meshfit


class Pretrain(meshfit.Trainer):
    def make_model(self, rngs):
        return meshfit.from_hub(self.config.model.name, rngs=rngs, pretrained=False)

    def make_data(self):
        options, tokenizer = self.config.data, AutoTokenizer.from_pretrained(self.config.model.name)
        # Each file is a document. For shards of many, use Dataset.from_json or from_parquet.
        table = datasets.Dataset.from_text(
            options.files, sample_by="document", encoding="utf-8-sig"
        )
        text = meshfit.data.documents(table, tokenizer)
        return {"train": meshfit.data.pack(text, options.length, split=True, cache=options.cache)}

    def loss(self, model, batch, ctx):
        return meshfit.Mean(model.losses(batch), batch["segments"] > 0)

    def make_callbacks(self):
        tokenizer = AutoTokenizer.from_pretrained(self.config.model.name)

        def write(model):
            return tokenizer.decode(
                model.generate([tokenizer.encode("def ")], 32, temperature=0.7)[0]
            )

        return [meshfit.callbacks.Sample(write, every=500)]


def get_config():
    config = meshfit.default_config()
    config.update(trainer=Pretrain, workdir="runs/pretrain", batch_size=8, steps=2000)
    config.model.name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    files = f"{sysconfig.get_path('stdlib')}/*.py"
    config.data = {"files": files, "length": 256, "cache": "runs/tokens"}
    config.optimizer.update(learning_rate=1e-3, schedule="cosine", warmup_steps=100, clip_norm=1.0)
    return config
