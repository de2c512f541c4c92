"""A small mixture-of-experts decoder, and the same written out plainly.

As a program, it trains in the folder that it is given, under all three widths.
"""

import functools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

sys.path.append(str(Path(__file__).parent.parent))
from support import configure, make, plain_loop

from meshfit import Mean, initialize, layers

WIDTH, HEADS, LAYERS, EXPERTS, TOP_K, CLASSES, LENGTH = 16, 4, 4, 4, 2, 32, 22
BATCH, BALANCE = 15, 0.3
_rng = np.random.default_rng(0)
_tokens = _rng.integers(CLASSES, size=(4 * BATCH, LENGTH + 1), dtype=np.int32)
DATA = {
    "x": _tokens[:, :-1],
    "y": _tokens[:, 1:],
    "segments": np.sort(_tokens[:, 1:] % 2, 1),
    "mask": np.arange(LENGTH) < _rng.integers(LENGTH + 1, size=(len(_tokens), 1)),
}
ALL = {"sequence": 2, "experts": 2, "stages": 2}
RULES = (("*/q/kernel", (None, "tensor")), ("head/kernel", (None, "tensor")))


class Block(nnx.Module):
    def __init__(self, rngs):
        self.q = nnx.Linear(WIDTH, WIDTH, use_bias=False, rngs=rngs)
        self.kv = nnx.Linear(WIDTH, WIDTH, use_bias=False, rngs=rngs)
        self.experts = layers.Experts(WIDTH, 8, EXPERTS, TOP_K, rngs=rngs)

    def __call__(self, x, segments, mask):
        q, kv = (layer(x).reshape(*x.shape[:2], HEADS, -1) for layer in (self.q, self.kv))
        mixed = layers.attention(q, kv[:, :, :2], kv[:, :, 2:], segments=segments, window=7)
        x = x + mixed.reshape(x.shape)
        return x + self.experts(x, mask)


class Decoder(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(CLASSES, WIDTH, rngs=rngs)
        self.blocks = layers.Stack(Block, LAYERS, rngs=rngs)
        self.head = nnx.Linear(WIDTH, CLASSES, rngs=rngs)


def loss(model, batch, ctx):
    x = model.blocks(model.embed(batch["x"]), batch["segments"], batch["mask"])
    losses = layers.cross_entropy(model.head, x, batch["y"])
    return Mean(losses, batch["mask"]) + BALANCE * layers.balance_loss(model, ctx)


def decoder(strategy="jit", devices=8, **changes):
    """`stages=2` is short for `strategy__stages=2`, and so for the other widths."""
    widths = ("replicas", "tensor", "sequence", "experts", "stages")
    changes = {f"strategy__{k}" if k in widths else k: value for k, value in changes.items()}
    own = {"steps": 2, "batch_size": BATCH, "steps_per_call": 1, "strategy__rules": RULES}
    own |= {"optimizer__learning_rate": 0.1, "optimizer__options": {"momentum": 0.9}}
    return make(configure(strategy, devices, **own | changes), Decoder, DATA, loss)


def every_expert(router, gate, up, down, x, top_k=TOP_K):
    """Each expert on each token. Also gives the probabilities, and which experts were chosen."""
    probabilities = jax.nn.softmax(x @ router)
    chosen = (probabilities[..., None] < probabilities[..., None, :]).sum(-1) < top_k
    gates = probabilities * chosen
    gates /= gates.sum(-1, keepdims=True) if top_k > 1 else 1
    hidden = jax.nn.silu(jnp.einsum("...w,ewh->...eh", x, gate))
    hidden *= jnp.einsum("...w,ewh->...eh", x, up)
    return jnp.einsum("...e,...eh,ehw->...w", gates, hidden, down), probabilities, chosen


def plain_terms(model, batch):
    """The cross-entropy, the balancing term, and each layer's loads."""
    mask, segments, behind = batch["mask"], batch["segments"], np.arange(LENGTH)
    behind = behind[:, None] - behind
    seen = (segments[:, None, :, None] == segments[:, None, None]) & (behind >= 0) & (behind < 7)

    def layer(x, own):
        q, kv = ((x @ own[name]["kernel"]).reshape(*x.shape[:2], HEADS, -1) for name in ("q", "kv"))
        mixed = jax.nn.dot_product_attention(q, kv[:, :, :2], kv[:, :, 2:], mask=seen)
        x = x + mixed.reshape(x.shape)
        out, *routing = every_expert(**own["experts"], x=x)
        mean, load = (a.mean((0, 1), where=mask[..., None]) for a in routing)
        return x + out, (EXPERTS * (mean * load / TOP_K).sum(), load)

    weights = nnx.to_pure_dict(nnx.state(model.blocks))
    x, (balances, loads) = jax.lax.scan(layer, model.embed(batch["x"]), weights)
    losses = optax.softmax_cross_entropy_with_integer_labels(model.head(x), batch["y"])
    return losses.mean(where=mask), balances.mean(), loads


@functools.cache
def reference(steps=2):
    def plain(model, batch):
        entropy, balance, _ = plain_terms(model, batch)
        return entropy + BALANCE * balance

    return plain_loop(nnx.jit(lambda: Decoder(nnx.Rngs(0)))(), DATA, plain, BATCH, steps)


if __name__ == "__main__":
    initialize()
    offload = {"remat": "Block", "offload": ("activations", "optimizer")}
    decoder("fsdp", (), **ALL, **offload, microbatches=2, workdir=sys.argv[1]).fit()
