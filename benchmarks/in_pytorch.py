"""The benchmarks' models and training loop, as a PyTorch user would write them."""

import torch
from torch import nn
from torch.nn import functional


class Pixels(nn.Module):
    def forward(self, x):
        return x / 255


def mlp(width):
    hidden = [nn.Linear(784, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(Pixels(), *hidden, nn.Linear(width, 10))


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        qkv = self.qkv(self.norm1(x)).view(*x.shape[:2], 3, self.heads, -1)
        q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).reshape(x.shape))
        return x + self.down(functional.gelu(self.up(self.norm2(x)), approximate="tanh"))


class Transformer(nn.Module):
    def __init__(self, width, heads, layers, length, vocabulary):
        super().__init__()
        self.tokens = nn.Parameter(width**-0.5 * torch.randn(vocabulary, width))
        self.positions = nn.Parameter(0.02 * torch.randn(length, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens):
        x = functional.embedding(tokens, self.tokens) + self.positions
        return functional.linear(self.norm(self.blocks(x)), self.tokens)


def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


def where_it_ran():
    if device() == "cpu":
        return {"platform": "cpu", "peak": None}
    return {"platform": "gpu", "peak": torch.cuda.max_memory_allocated()}


def loop(model, batches, rate, bfloat16=False, compiled=False):
    """Gives `train(steps)`, as the other contenders do."""
    where = device()
    optimizer = torch.optim.Adam(model.to(where).parameters(), rate, fused=True)

    def loss(x, y):
        with torch.autocast(where, torch.bfloat16, enabled=bfloat16):
            return functional.cross_entropy(model(x).flatten(0, -2), y.flatten().long())

    loss = torch.compile(loss) if compiled else loss

    def train(steps):
        for _ in range(steps):
            batch = next(batches)
            value = loss(*(torch.from_numpy(batch[n]).to(where, non_blocking=True) for n in "xy"))
            optimizer.zero_grad()
            value.backward()
            optimizer.step()
        value.item()

    return train
