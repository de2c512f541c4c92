"""GRPO: SmolLM2 answers each question several times, and learns from the answers that score best.

meshfit train --config examples/grpo.py

The reward here is the share of capital letters. Put your own check in its place.
"""

import numpy as np
from transformers import AutoTokenizer

import meshfit

QUESTIONS = ["Name a fruit.", "Say hello.", "Name a country.", "Shout for help."]
GROUP, ANSWER, LENGTH = 8, 8, 48  # Answers to a question, and tokens in an answer and in a row.


def reward(text):
    return sum(map(str.isupper, text)) / max(len(text), 8)


def row(prompt, answer):
    """Only the answer's tokens are targets."""
    padding = LENGTH + 1 - len(prompt) - len(answer)
    targets = [-1] * len(prompt) + answer + [-1] * padding
    return (prompt + answer + [0] * padding)[:-1], targets[1:]


class Grpo(meshfit.Trainer):
    def make_model(self, rngs):
        return meshfit.from_hub(self.config.model.name, rngs=rngs)

    def loss(self, model, batch, ctx):
        # With one step on each round's answers, the policy has not moved, so nothing is clipped.
        return meshfit.Mean(model.losses(batch) * batch["gain"][:, None], batch["targets"] >= 0)

    def fit(self, callbacks=()):
        tokenizer = AutoTokenizer.from_pretrained(self.config.model.name)
        talks = [[{"role": "user", "content": text}] for text in QUESTIONS]
        every = tokenizer.apply_chat_template(talks, add_generation_prompt=True, return_dict=False)
        with self.training(callbacks) as run:
            while not run.finished:
                rng = np.random.default_rng([self.config.seed, run.step])
                chosen = rng.integers(len(every), size=self.config.batch_size // GROUP)
                prompts = [every[i] for i in chosen.repeat(GROUP)]
                seed = int(rng.integers(2**32))  # Another in each round, and the same on a resume.
                answers = self.model.generate(prompts, ANSWER, temperature=1, seed=seed)
                texts = tokenizer.batch_decode(answers, skip_special_tokens=True)
                scores = np.reshape(list(map(reward, texts)), (-1, GROUP))
                gain = (scores - scores.mean(1, keepdims=True)) / (
                    scores.std(1, keepdims=True) + 1e-4
                )
                inputs, targets = map(np.array, zip(*map(row, prompts, answers), strict=True))
                run.train_on({"inputs": inputs, "targets": targets, "gain": gain.ravel()})
                run.log({"reward": scores.mean(), "answer": texts[0]})


def get_config():
    config = meshfit.default_config()
    config.update(trainer=Grpo, workdir="runs/grpo", batch_size=2 * GROUP, steps=12)
    config.model.name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config.lora.rank = 8
    config.optimizer.learning_rate = 1e-3
    return config
