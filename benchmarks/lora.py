"""LoRA on SmolLM2 in float32: meshfit's tokens per second over those of transformers with peft.

Both train rank-8 adapters on every linear layer but the head, with Adam, on the same cores. Short
rounds alternate in one process, and the figure is the median of the pairs' ratios.
"""

import argparse
import statistics

import jax
import numpy as np
import peft
import torch
import transformers
from workloads import fitting, seconds

import meshfit

NAME, RANK, RATE = "HuggingFaceTB/SmolLM2-135M-Instruct", 8, 1e-4


def with_meshfit(tokens):
    class Lora(meshfit.Trainer):
        def make_model(self, rngs):
            return meshfit.from_hub(NAME, rngs=rngs)

        def make_data(self):
            return {"train": {"inputs": tokens[:, :-1], "targets": tokens[:, 1:]}}

        def loss(self, model, batch, ctx):
            return model.losses(batch)

    config = meshfit.default_config()
    config.update(steps=0, batch_size=len(tokens), strategy={"devices": (0,)})
    config.update(lora={"rank": RANK}, optimizer={"learning_rate": RATE})
    return fitting(Lora(config))


def with_peft(tokens):
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    base = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32").to(device)
    options = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear")
    model = peft.get_peft_model(base, options).train()
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], RATE)
    tokens = torch.tensor(tokens, device=device)

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            logits = model(tokens[:, :-1], use_cache=False).logits
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
            loss.backward()
            optimizer.step()
        loss.item()

    return train


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"rows": 4, "length": 256, "steps": 3, "rounds": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    tokens = np.random.default_rng(0).integers(0, 49152, (options.rows, options.length + 1))
    contenders = {"meshfit": with_meshfit(tokens), "peft": with_peft(tokens)}
    speeds = {name: [] for name in contenders}
    for train in contenders.values():
        train(1)
    for _ in range(options.rounds):
        for name, train in contenders.items():
            speeds[name].append(options.steps * tokens[:, 1:].size / seconds(train, options.steps))
    for name, each in speeds.items():
        print(f"{name}: {statistics.median(each):.0f} tokens/s")
    ratios = np.divide(*speeds.values())
    print(f"ratio: {np.median(ratios):.2f} (from {ratios.min():.2f} to {ratios.max():.2f})")


if __name__ == "__main__":
    main()
