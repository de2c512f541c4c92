"""Attention: checks a call, and gives each device's rows and heads to a kernel."""

import functools
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from meshfit.configs.values import read_argument, whole
from meshfit.errors import UsageError
from meshfit.layers import blockwise, kernels
from meshfit.layers.blockwise import Pattern
from meshfit.model import policy as policies
from meshfit.model import site as sites
from meshfit.strategies.arrangements import check_heads
from meshfit.trees import promotable


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    segments: Any = None,
    window: int | None = None,
    scale: Any = None,
) -> jax.Array:
    """`softmax(scale * q @ k.T) @ v` for each head, in memory that is linear in the length.

    Args:
        q: Queries, with the axes (batch, length, heads, depth). The batch axis may be left out.
        k, v: Keys and values, likewise. Several query heads may share each of their heads.
        causal: Position i sees positions up to i.
        segments: An integer for each position. Only positions with the same one see each other.
        window: Each position sees itself and `window - 1` earlier ones. It implies `causal`.
        scale: By default, 1 / sqrt(depth).
    """
    q, k, v = map(promotable, (q, k, v))
    segments = None if segments is None else jnp.asarray(segments)
    window = None if window is None else read_argument("attention: window", window, whole(1))
    _check(q, k, v, segments, window)
    if policy := policies.active.get():
        policy.findings.heads.add(q.shape[-2])
        policy.hand("sequence", (q, k, v, q))
    if scale is None:
        scale = q.shape[-1] ** -0.5
    elif not isinstance(scale, numbers.Real):  # Kernels take a constant, and this may be learned.
        q, scale = (q * promotable(scale)).astype(q.dtype), 1.0
    is_short = window is not None and window < k.shape[-3]
    pattern = Pattern(
        bool(causal) or window is not None, window if is_short else None, float(scale)
    )
    dtype = jnp.result_type(q, k, v)
    arrays = [x.astype(dtype) for x in (q, k, v)]
    arrays.append(None if segments is None else segments.astype(jnp.int32))
    if q.ndim == 3:
        return _attention(*jax.tree.map(lambda x: x[None], arrays), pattern=pattern)[0]
    return _attention(*arrays, pattern=pattern)


def _check(q: jax.Array, k: jax.Array, v: jax.Array, segments: Any, window: Any) -> None:
    got = f"attention got q {q.shape}, k {k.shape} and v {v.shape}."
    if not (q.ndim in (3, 4) and q.ndim == k.ndim and q.size and k.size):
        raise UsageError(f"{got} Give each the axes (batch, length, heads, depth), none empty.")
    if k.shape != v.shape or (q.shape[:-3], q.shape[-1]) != (k.shape[:-3], k.shape[-1]):
        raise UsageError(f"{got} Give k and v one shape, with the batch and the depth of q.")
    if q.shape[-2] % k.shape[-2]:
        raise UsageError(
            f"{got} The {q.shape[-2]} query heads must be a multiple of the {k.shape[-2]} key "
            "heads. The axes are (batch, length, heads, depth)."
        )
    if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in (q, k, v)):
        raise UsageError(f"attention got {q.dtype}, {k.dtype} and {v.dtype}. Give it floats.")
    if (window or segments is not None) and q.shape[-3] != k.shape[-3]:
        raise UsageError(f"{got} With segments or a window, give q and k the same length.")
    if segments is not None and (
        segments.shape != q.shape[:-2] or segments.dtype.kind not in "biu"
    ):
        raise UsageError(
            f"attention: segments is {segments.dtype}{list(segments.shape)}. Give one integer for "
            f"each position, in the shape {q.shape[:-2]}."
        )


# Jitted so that a model's layers share one trace.
@functools.partial(jax.jit, static_argnames="pattern")
def _attention(q: Any, k: Any, v: Any, segments: Any, *, pattern: Pattern) -> jax.Array:
    site = sites.current.value
    if site is None:
        return _outside_a_trainer(q, k, v, segments, pattern)
    if site.device is None:
        # The matmuls that utilisation is counted by: each query with every key in its reach.
        k, v = k[:, : pattern.window], v[:, : pattern.window]
        mask = (
            None
            if segments is None
            else segments[:, None, :, None] == segments[:, None, None, : k.shape[1]]
        )
        return jax.nn.dot_product_attention(q, k, v, mask=mask)
    kernel = kernels.choose(site.device, q, k, segments, pattern)
    if site.mesh is None or _sees_one_device():
        return kernel(q, k, v, segments, pattern)
    has_rows = len(q) >= site.shards
    if not (has_rows or site.axes.sequence) or jax.sharding.get_abstract_mesh().manual_axes:
        return blockwise.attend(q, k, v, segments, pattern)  # The compiler can split this one.
    return _on_each_device(kernel, site, q, k, v, segments, pattern)


def _on_each_device(
    kernel: kernels.Kernel,
    site: sites.Site,
    q: Any,
    k: Any,
    v: Any,
    segments: Any,
    pattern: Pattern,
) -> jax.Array:
    """The compiler cannot split a kernel, and would run all of it on every device.

    Devices that share the length trade it for heads: each gets all positions of a few heads, and
    so the same work under any mask.
    """
    assert site.mesh
    sequence, lengths = site.axes.sequence, (q.shape[1], k.shape[1], v.shape[1])
    along, heads = sequence.width, site.axes.tensor.if_it_divides(q.shape[2])
    check_heads(q.shape[2], along, site.axes.tensor.width, site.shards * along)
    width = along * heads.width
    k, v = (jnp.repeat(x, width // math.gcd(width, x.shape[2]), 2) for x in (k, v))

    def padded(x: jax.Array) -> jax.Array:
        return jnp.pad(x, ((0, 0), (0, -x.shape[1] % along), (0, 0), (0, 0)))

    def attend(arrays: Any, segments: Any) -> jax.Array:
        if along > 1:
            arrays = jax.lax.all_to_all(arrays, sequence.name, 2, 1, tiled=True)
        q, k, v = (x[:, :length] for x, length in zip(arrays, lengths, strict=True))
        out = kernel(q, k, v, segments, pattern)
        return (
            jax.lax.all_to_all(padded(out), sequence.name, 1, 2, tiled=True) if along > 1 else out
        )

    # Rows that the devices cannot share evenly are padded, where the caller does not see it.
    rows = site.batch_axes if len(q) >= site.shards else ()
    extra = -len(q) % site.shards if rows else 0
    given = jax.tree.map(
        lambda x: jnp.pad(x, [(0, extra)] + [(0, 0)] * (x.ndim - 1)) if extra else x,
        ([padded(x) for x in (q, k, v)], segments),
    )
    split = PartitionSpec(rows or None, sequence.name, heads.name)
    return jax.shard_map(
        attend,
        mesh=site.mesh,
        in_specs=(split, PartitionSpec(rows or None)),
        out_specs=split,
        check_vma=False,
    )(*given)[: len(q), : lengths[0]]


def _outside_a_trainer(q: Any, k: Any, v: Any, segments: Any, pattern: Pattern) -> jax.Array:
    """Nothing says how arrays are split here, so a fused kernel is for a lone device only."""
    mesh = jax.typeof(q).sharding.mesh
    if (jax.device_count() if mesh.empty else mesh.size) > 1:
        return blockwise.attend(q, k, v, segments, pattern)
    device = jax.devices()[0]
    on_cuda = kernels.for_cuda(q, k, pattern)
    if device.platform == "gpu":
        on_cuda = kernels.choose(device, q, k, segments, pattern)
    chosen: dict[str, Any] = {
        "cuda": on_cuda,
        "tpu": kernels.for_tpu(q, k),
        "default": blockwise.attend,
    }
    branches = {name: functools.partial(f, pattern=pattern) for name, f in chosen.items()}
    return jax.lax.platform_dependent(q, k, v, segments, **branches)


def _sees_one_device() -> bool:
    """True inside the user's own `shard_map`."""
    mesh = jax.sharding.get_abstract_mesh()
    return not mesh.empty and mesh.are_all_axes_manual
