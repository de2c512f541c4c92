"""Teaches MiniLM to find a question's answer, with the batch's other answers as the negatives.

meshfit train  --config examples/sentence_encoder.py
meshfit export --config runs/encoder/config.json --format hub --out runs/my_encoder
"""

from pathlib import Path

import datasets
import jax.numpy as jnp
import numpy as np
from flax import nnx
from transformers import AutoTokenizer

import meshfit


def embed(model, tokens, mask):
    """The mean of the hidden states, at length 1, as this model's `modules.json` says."""
    total = (model(tokens, mask) * mask[..., None]).sum(1)
    return total / jnp.linalg.norm(total, axis=-1, keepdims=True)


def recall(vectors):
    questions, answers = vectors
    return np.mean((questions @ answers.T).argmax(1) == np.arange(len(answers)))


class Encoder(meshfit.Trainer):
    def make_model(self, rngs):
        return meshfit.from_hub(self.config.model.name, rngs=rngs)

    def make_data(self):
        tokenizer = AutoTokenizer.from_pretrained(self.config.model.name)

        def pair(row, rng):
            texts = [message["content"] for message in row["messages"][-2:]]
            both = tokenizer(texts, padding="max_length", truncation=True, max_length=48)
            return {"tokens": np.array(both["input_ids"]), "mask": np.array(both["attention_mask"])}

        splits = datasets.Dataset.from_json(self.config.data.file).train_test_split(0.25, seed=0)
        return {name: meshfit.data.transform(rows, pair) for name, rows in splits.items()}

    def loss(self, model, batch, ctx):
        vectors = [embed(model, batch["tokens"][:, i], batch["mask"][:, i]) for i in (0, 1)]
        losses = -nnx.log_softmax(20 * vectors[0] @ vectors[1].T).diagonal()
        # In evaluation, each question is compared with all the answers of its split.
        return (
            losses
            if ctx.training
            else {"loss": losses, "recall": meshfit.metrics.Collect(vectors, recall)}
        )


def get_config():
    config = meshfit.default_config()
    config.update(trainer=Encoder, workdir="runs/encoder", batch_size=16, epochs=3)
    config.model.name = "sentence-transformers/all-MiniLM-L6-v2"
    config.data.file = str(Path(__file__).with_name("conversations.jsonl"))
    config.optimizer.learning_rate = 5e-5
    return config
