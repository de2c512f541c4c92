"""Published models in float32: meshfit's speed over that of `transformers`, on the same cores.

Short rounds alternate in one process, and each figure is the median of the pairs' ratios.
"""

import argparse

import numpy as np
import optax
import torch
import transformers
from flax import nnx
from workloads import fitting, seconds

import meshfit

RNG, RATE = np.random.default_rng(0), 1e-5


def fine_tuning(name, auto, inputs):
    """With a new head of two classes, the published dropout and Adam."""
    labels = RNG.integers(2, size=len(inputs[0]))

    class Classifier(meshfit.Trainer):
        def make_model(self, rngs):
            return meshfit.from_hub(name, labels=2, rngs=rngs)

        def make_data(self):
            return {"train": {"x": inputs, "y": labels}}

        def loss(self, model, batch, ctx):
            return optax.softmax_cross_entropy_with_integer_labels(model(*batch["x"]), batch["y"])

    config = meshfit.default_config()
    config.update(steps=0, batch_size=len(labels), optimizer={"learning_rate": RATE})
    model = auto.from_pretrained(name, num_labels=2, ignore_mismatched_sizes=True).train()
    optimizer = torch.optim.Adam(model.parameters(), RATE, fused=True)
    tensors = [torch.tensor(x.transpose(0, 3, 1, 2) if x.ndim == 4 else x) for x in inputs]

    def theirs(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            model(*tensors, labels=torch.tensor(labels)).loss.backward()
            optimizer.step()

    return fitting(Classifier(config)), theirs


def minilm():
    """32 × 128 tokens, of which a quarter are padding."""
    inputs = RNG.integers(1, 30000, (32, 128)), np.arange(128) < RNG.integers(64, 129, (32, 1))
    auto = transformers.AutoModelForSequenceClassification
    return fine_tuning("sentence-transformers/all-MiniLM-L6-v2", auto, inputs)


def vit():
    """Four images of 224²."""
    images = RNG.normal(size=(4, 224, 224, 3)).astype("f")
    auto = transformers.AutoModelForImageClassification
    return fine_tuning("google/vit-base-patch16-224", auto, (images,))


def generating():
    """SmolLM2 draws 32 tokens after each of 4 prompts of 64, with top_p=0.9."""
    name, prompts = "HuggingFaceTB/SmolLM2-135M-Instruct", RNG.integers(3, 40000, (4, 64))
    model = meshfit.from_hub(name, rngs=nnx.Rngs(0))
    other = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")

    def ours(count):
        model.generate(prompts, 32 * count, temperature=1, top_p=0.9, stop=())

    def theirs(count):
        tokens, lengths = (
            torch.tensor(prompts),
            dict.fromkeys(("min_new_tokens", "max_new_tokens"), 32 * count),
        )
        mask = torch.ones_like(tokens)
        other.generate(tokens, attention_mask=mask, do_sample=True, top_k=0, top_p=0.9, **lengths)

    return ours, theirs


def main():
    races = {race.__name__: race for race in (minilm, vit, generating)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=races, default=list(races))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for name in options.only:
        contenders = races[name]()
        times = np.array([[seconds(x, 1) for x in contenders] for _ in range(1 + options.rounds)])
        (ours, theirs), ratios = np.median(times[1:], 0), times[1:, 1] / times[1:, 0]
        spread = f"from {ratios.min():.2f} to {ratios.max():.2f}"
        print(f"{name}: {np.median(ratios):.2f} ({spread}); {ours:.2f} s against {theirs:.2f} s")


if __name__ == "__main__":
    main()
