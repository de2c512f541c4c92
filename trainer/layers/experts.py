"""A mixture of experts that drops no token, and its load-balancing loss."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import errors, nnx
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from meshfit.configs.values import read_argument, whole
from meshfit.errors import UsageError
from meshfit.layers import dispatch
from meshfit.layers.dispatch import Weights
from meshfit.model import policy as policies
from meshfit.model import site as sites
from meshfit.model.context import Context
from meshfit.model.routing import EXPERT_AXES, Routing, routings
from meshfit.trees import promotable, wide


class Experts(nnx.Module):
    """`count` gated MLPs, `(silu(x @ gate) * (x @ up)) @ down`, of which each token uses `top_k`.

    Their results are weighted by the router's probabilities.

    Args:
        width, hidden: The size of a token, and of an expert's inner layer.
        normalize: Scales a token's weights to add up to 1. By default it does unless `top_k=1`,
            where the router would then learn nothing.
    """

    def __init__(
        self,
        width: int,
        hidden: int,
        count: int,
        top_k: int,
        *,
        normalize: bool | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        width = read_argument("Experts: width", width, whole(1))
        hidden = read_argument("Experts: hidden", hidden, whole(1))
        count = read_argument("Experts: count", count, whole(1))
        top_k = read_argument("Experts: top_k", top_k, whole(1))
        if top_k > count:
            raise UsageError(f"Experts: top_k={top_k} is more than count={count}. Lower top_k.")

        def each(inputs: int, outputs: int, *axes: str | None) -> nnx.Param[Array]:
            init = nnx.initializers.lecun_normal(batch_axis=0)
            metadata: dict[str, Any] = {EXPERT_AXES: (None, *axes)}
            return nnx.Param(init(rngs.params(), (count, inputs, outputs), param_dtype), **metadata)

        self.top_k, self.normalize = top_k, top_k > 1 if normalize is None else normalize
        init = nnx.initializers.lecun_normal()
        self.router = nnx.Param(init(rngs.params(), (width, count), param_dtype))
        # FSDP is to split them by rows, which a GPU gathers with no transpose.
        self.gate = each(width, hidden, "data", "tensor")
        self.up = each(width, hidden, "data", "tensor")
        self.down = each(hidden, width, "tensor", None)

    def __call__(self, x: ArrayLike, mask: ArrayLike | None = None) -> Array:
        """Applies the experts to `x`, with the axes (batch, ..., width), and keeps its shape.

        `mask` has one entry for each token, and is false on those that `balance_loss` is to ignore.
        """
        x, mask = _checked(x, mask, len(self.router[...]))
        policy = policies.active.get()
        weights = tuple(promotable(w[...]) for w in (self.gate, self.up, self.down))
        half = policy.half if policy else None
        dtype = jnp.result_type(x, *weights) if half is None else half
        # At full precision, since rounding here changes which experts a token gets.
        full = wide(dtype)
        logits = jnp.matmul(x.astype(full), self.router[...].astype(full), precision="highest")
        probabilities = jax.nn.softmax(logits)
        picked = _pick(logits, self.top_k)
        gates = jnp.where(picked, probabilities[..., None, :], 0).sum(-1)
        if self.normalize:
            gates /= gates.sum(-1, keepdims=True)
        if policy:
            policy.note_traffic("experts", x)
            self._record(policy, jnp.stack([probabilities, picked.sum(-2, dtype=full)], -2), mask)
        weights = jax.tree.map(lambda w: w.astype(dtype), weights)
        out = _mix(weights, x.astype(dtype), gates, picked.argmax(-1))
        return out.astype(jnp.result_type(x, dtype))

    def _record(self, policy: policies.Policy, tokens: Array, mask: Array) -> None:
        rows = jnp.where(mask[..., None, None], tokens, 0).sum(range(1, mask.ndim))
        try:
            if hasattr(self, "routing"):
                self.routing.set_value((*self.routing.get_value(), rows))
            else:
                self.routing: Routing = Routing((rows,))
        except errors.TraceContextError:  # Under JAX's own transforms, no module can be changed.
            policy.findings.lost_routing = True


def _checked(x: ArrayLike, mask: ArrayLike | None, width: int) -> tuple[Array, Array]:
    x = promotable(x)
    if not (x.size and x.shape[1:][-1:] == (width,) and jnp.issubdtype(x.dtype, jnp.floating)):
        raise UsageError(
            f"Experts got {x.dtype}{list(x.shape)}. Give it floats with the axes (batch, ..., "
            f"{width}), none empty."
        )
    mask = jnp.ones(x.shape[:-1], bool) if mask is None else jnp.asarray(mask)
    if mask.shape != x.shape[:-1]:
        raise UsageError(
            f"Experts got a mask of shape {mask.shape}. Give one entry for each token, in the "
            f"shape {x.shape[:-1]}."
        )
    return x, mask != 0


def _pick(logits: Array, top_k: int) -> Array:
    """The top experts, one-hot as (..., choice, expert). `lax.top_k` would all-gather the rows."""
    left, picks = jax.lax.stop_gradient(logits), []
    for _ in range(top_k):
        picks.append(jnp.arange(left.shape[-1]) == left.argmax(-1, keepdims=True))
        left = jnp.where(picks[-1], -jnp.inf, left)
    return jnp.stack(picks, -2)


@jax.jit
def _mix(weights: Weights, x: Array, gates: Array, chosen: Array) -> Array:
    """`dispatch.mix` on each device's tokens and experts."""
    site = sites.current.value
    if site and site.is_sketch:
        # The same arithmetic and activations, with no sorting to be mistaken for coupled rows.
        repeated = jnp.broadcast_to(x[..., None, :], (*gates.shape, x.shape[-1]))
        results = dispatch.gated_mlp([w[0] for w in weights], repeated)
        return (results * gates[..., None].astype(x.dtype)).sum(-2)
    if not (site and site.mesh and site.is_global):
        return _on_one_device(None, None, weights, x, gates, chosen)

    experts, hidden = site.axes.experts.name, site.axes.tensor.if_it_divides(weights[0].shape[-1])
    inward, outward = (experts, None, hidden.name), (experts, hidden.name, None)
    # A copy for each device that has other tokens. `shard_map` would otherwise add up their
    # gradients itself, in 16 bits and for each microbatch.
    holders = tuple(x for x in (*site.batch_axes, site.axes.sequence.name) if x and x != experts)
    count, specs = math.prod(site.mesh.shape[x] for x in holders), (inward, inward, outward)
    copies = [
        jax.lax.broadcast(site.constrain(w, *x), [count])
        for w, x in zip(weights, specs, strict=True)
    ]
    axes = [(site.batch_axes, site.shards), site.axes.sequence][: x.ndim - 1]
    extra = [(0, -size % width) for size, (_, width) in zip(x.shape, axes, strict=False)]
    extra += [(0, 0)] * (x.ndim - len(extra))
    tokens = PartitionSpec(*(names for names, _ in axes))
    out = jax.shard_map(
        lambda own, *rest: _on_one_device(experts, hidden.name, [w[0] for w in own], *rest),
        mesh=site.mesh,
        in_specs=([PartitionSpec(holders, *x) for x in specs], tokens, tokens, tokens),
        out_specs=tokens,
        check_vma=False,
    )(copies, jnp.pad(x, extra), jnp.pad(gates, extra), jnp.pad(chosen, extra, constant_values=-1))
    return out[tuple(map(slice, x.shape))]


def _on_one_device(experts: str | None, hidden: str | None, weights: Weights, *own: Array) -> Array:
    """All-gathers the tokens along the axis `experts`, applies this device's experts to them, and
    reduce-scatters the sums. `hidden` is the mesh axis that splits the experts' inner layer."""
    count = held = len(weights[0])
    x, gates, chosen = jax.lax.all_gather(own, experts, tiled=True) if experts else own
    if experts:
        count *= jax.lax.axis_size(experts)
        chosen -= held * jax.lax.axis_index(experts)
    flat, gates, chosen = (array.reshape(-1, array.shape[-1]) for array in (x, gates, chosen))
    out = dispatch.mix(weights, flat, gates, chosen, count).reshape(x.shape).astype(x.dtype)
    out = jax.lax.psum_scatter(out, experts, tiled=True) if experts else out
    return jax.lax.psum(out, hidden) if hidden else out


def balance_loss(model: nnx.Module, ctx: Context) -> Array:
    """The load-balancing term: 1 when the experts are used evenly, and more when they are not.

    It is `count * sum(share of choices * mean probability)` over the whole batch's unmasked tokens,
    averaged over the calls of `Experts` in `model` so far. `ctx` is the one that `loss` was given.
    """
    policy = policies.active.get()
    if policy is None:
        raise UsageError("balance_loss needs a batch. Call it in a trainer's loss, with its ctx.")
    if policy.findings.lost_routing:
        raise UsageError(
            "balance_loss cannot see a call of Experts inside jax.jit, jax.checkpoint or a JAX "
            "loop. Use layers.Stack and config.remat, or Flax's own transforms."
        )
    rows = len(ctx.mask)
    records = routings(model, rows)
    if records is None:
        raise UsageError(
            f"balance_loss needs Experts to be called with the batch's {rows} rows on the "
            "first axis."
        )
    if not records:
        raise UsageError("balance_loss found no call of Experts. Call the model before it.")
    terms = []
    for sums in (record.sum(0) for record in records):
        totals = sums.sum(-1, keepdims=True)
        shares = sums / jnp.where(totals > 0, totals, 1)
        probabilities, choices = shares[:, 0], shares[:, 1]
        terms.append(sums.shape[-1] * (probabilities * choices).sum(-1))
    return jnp.concatenate(terms).mean()
