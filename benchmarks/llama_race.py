"""A Llama of 1.1B parameters in bfloat16 on one device: trained whole on packed rows, or by LoRA.

The peer is `transformers`, with `torch.compile` or `peft`. Both start from random weights.
"""

import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from workloads import LLAMA_1B, RATE, fitting, jax_peak, tokens_per_second

SMALL = LLAMA_1B | {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
RANK = 8


class Job(NamedTuple):
    is_lora: bool
    small: bool

    @property
    def size(self):
        return SMALL if self.small else LLAMA_1B

    @property
    def shape(self):
        return (2, 128) if self.small else (8, 1024) if self.is_lora else (4, 4096)

    def batch(self):
        """Without LoRA, each row has documents of about an eighth of its length."""
        rng, places = np.random.default_rng(0), np.arange(self.shape[1], dtype=np.int32)
        inputs, targets = rng.integers(self.size["vocab_size"], size=(2, *self.shape), dtype="i")
        if self.is_lora:
            return {"inputs": inputs, "targets": targets}
        starts = (rng.random(self.shape) < 8 / len(places)) | (places == 0)
        positions = places - np.maximum.accumulate(starts * places, 1)
        packing = {"segments": starts.cumsum(1, dtype="i"), "positions": positions}
        return {"inputs": inputs, "targets": targets} | packing

    def flops_per_token(self):
        """As `mfu` counts them, but that LoRA's frozen weights need no gradient."""
        width, layers = self.size["hidden_size"], self.size["num_hidden_layers"]
        shared = self.size["num_key_value_heads"] / self.size["num_attention_heads"]
        block = width * (2 * width * (1 + shared) + 3 * self.size["intermediate_size"])
        weights = layers * block + width * self.size["vocab_size"]
        return (4 if self.is_lora else 6) * weights + 6 * layers * self.shape[1] * width

    def measure(self, train):
        speed = tokens_per_second(train, np.prod(self.shape), 2 if self.small else 20)
        return {"tokens_per_second": speed, "flops": speed * self.flops_per_token()}


def with_meshfit(job):
    import meshfit

    class Llama(meshfit.Trainer):
        def make_model(self, rngs):
            dtype = "bfloat16" if job.is_lora else "float32"
            return meshfit.from_hub(folder, rngs=rngs, pretrained=False, param_dtype=dtype)

        def make_data(self):
            return {"train": job.batch()}

        def loss(self, model, batch, ctx):
            return model.losses(batch)

    config = meshfit.default_config()
    config.update(steps=0, batch_size=job.shape[0], precision="bfloat16")
    config.update(optimizer={"learning_rate": RATE}, strategy={"devices": (0,)})
    config.update(lora={"rank": RANK} if job.is_lora else {})
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(job.size))
        trainer = Llama(config)
        result = job.measure(fitting(trainer)) | {"peak": jax_peak()}
        return result | {"planned_peak": meshfit.plan(trainer).best.peak_bytes}


def with_torch(job):
    import in_pytorch
    import torch
    import transformers

    device = in_pytorch.device()
    # Flex attention skips the blocks between documents. On a CPU it has no gradient.
    kernel = "flex_attention" if device == "cuda" and not job.is_lora else "sdpa"
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**job.size),
            attn_implementation=kernel,
            dtype="bfloat16" if job.is_lora else "float32",
        )
    if job.is_lora:
        import peft

        options = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear")
        model = peft.get_peft_model(model, options)
    trained = [each for each in model.train().parameters() if each.requires_grad]
    optimizer = torch.optim.Adam(trained, RATE, fused=True)
    batch = {name: torch.tensor(x, device=device).long() for name, x in job.batch().items()}

    def loss():
        with torch.autocast(device, torch.bfloat16):
            # It finds the documents from the positions.
            out = model(batch["inputs"], position_ids=batch.get("positions"), use_cache=False)
            logits, targets = out.logits.flatten(0, 1), batch["targets"].flatten()
            return torch.nn.functional.cross_entropy(logits, targets)

    loss = loss if job.is_lora else torch.compile(loss)

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            (value := loss()).backward()
            optimizer.step()
        value.item()

    return job.measure(train) | in_pytorch.where_it_ran()
