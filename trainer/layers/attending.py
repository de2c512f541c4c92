"""`attention`: checks its arguments, and gives each device's rows and heads to a kernel."""

import dataclasses
import functools
import math
import numbers

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from meshfit.configs.values import read_argument, whole
from meshfit.errors import UsageError
from meshfit.layers import blockwise, fused, kernels
from meshfit.layers.blockwise import Pattern
from meshfit.layers.fused import Kernel
from meshfit.model import policy as policies
from meshfit.model import site as sites
from meshfit.model.policy import AttentionCall
from meshfit.model.site import Site
from meshfit.strategies.arrangements import nearest_widths
from meshfit.trees import promotable


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    causal: bool = False,
    segments: ArrayLike | None = None,
    window: int | None = None,
    scale: ArrayLike | None = None,
) -> Array:
    """`softmax(scale * q @ k.T) @ v` for each head, without ever holding the scores whole.

    Args:
        q: Queries, with the axes (batch, length, heads, depth). The batch axis may be left out.
        k, v: Keys and values, likewise. Several query heads may share each of their heads.
        causal: Position i sees positions up to i.
        segments: An integer for each position. Only positions with the same one see each other.
        window: Each position sees itself and `window - 1` earlier ones. It implies `causal`.
        scale: By default, 1 / sqrt(depth). It may be learned.
    """
    q, k, v = map(promotable, (q, k, v))
    segments = None if segments is None else jnp.asarray(segments)
    window = None if window is None else read_argument("attention: window", window, whole(1))
    _check(q, k, v, segments, window)
    if scale is None:
        scale = q.shape[-1] ** -0.5
    elif not isinstance(scale, numbers.Real):  # Kernels take a constant, and this may be learned.
        q, scale = (q * promotable(scale)).astype(q.dtype), 1.0
    is_causal = bool(causal) or window is not None
    pattern = Pattern(is_causal, window if window and window < k.shape[-3] else None, float(scale))
    dtype = jnp.result_type(q, k, v)
    ids = None if segments is None else segments.astype(jnp.int32)
    arrays = q.astype(dtype), k.astype(dtype), v.astype(dtype), ids
    batched = jax.tree.map(lambda x: x[None], arrays) if q.ndim == 3 else arrays
    if policy := policies.active.get():
        policy.findings.attention.add(_call_of(batched[0], batched[1], ids, pattern))
        policy.note_traffic("sequence", (q, k, v, q))
    out = _attention(*batched, pattern=pattern)
    return out[0] if q.ndim == 3 else out


def _call_of(q: Array, k: Array, ids: Array | None, pattern: Pattern) -> AttentionCall:
    rows, queries, heads, depth = q.shape
    sizes = rows, queries, k.shape[1], heads, depth
    return AttentionCall(*sizes, q.dtype, ids is not None, **dataclasses.asdict(pattern))


def _check(q: Array, k: Array, v: Array, segments: Array | None, window: int | None) -> None:
    got = f"attention got q {q.shape}, k {k.shape} and v {v.shape}."
    rows = q.shape[:-2]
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
    if segments is not None and (segments.shape != rows or segments.dtype.kind not in "biu"):
        raise UsageError(
            f"attention: segments is {segments.dtype}{list(segments.shape)}. Give one integer for "
            f"each position, in the shape {rows}."
        )


def choose(site: Site, call: AttentionCall) -> kernels.Choice:
    """The kernel that a call takes in a trainer."""
    assert site.device
    choice, mesh = kernels.choose(site.device, call), jax.sharding.get_abstract_mesh()
    if choice.kernel is blockwise.attend or _is_local(site) or _can_be_mapped(site, call.rows):
        return choice
    cause = "it is inside a shard_map" if mesh.manual_axes else "a call has fewer rows than devices"
    return kernels.fallback(f"{cause}, and the compiler can split no other kernel")


def _is_local(site: Site) -> bool:
    """Whether arrays are one device's, as they are inside the user's own `shard_map`."""
    mesh = jax.sharding.get_abstract_mesh()
    return site.mesh is None or (not mesh.empty and mesh.are_all_axes_manual)


def _can_be_mapped(site: Site, rows: int) -> bool:
    return site.is_global and (rows >= site.shards or bool(site.axes.sequence))


def _differentiable(kernel: Kernel) -> Kernel:
    return kernel if kernel is blockwise.attend else functools.partial(fused.run, kernel)


# Jitted so that a model's layers share one trace.
@functools.partial(jax.jit, static_argnames="pattern")
def _attention(q: Array, k: Array, v: Array, segments: Array | None, *, pattern: Pattern) -> Array:
    site = sites.current.value
    if site is None:
        return _outside_a_trainer(q, k, v, segments, pattern)
    if site.device is None:
        return _for_analysis(q, k, v, segments, pattern)
    kernel = choose(site, _call_of(q, k, segments, pattern)).kernel
    # The compiler drops what only a second derivative would read, which a sketch would count.
    kernel = kernel if site.is_sketch else _differentiable(kernel)
    if not _is_local(site) and _can_be_mapped(site, len(q)):
        return _on_each_device(kernel, site, (q, k, v), segments, pattern)
    return kernel(q, k, v, segments, pattern)


def _for_analysis(q: Array, k: Array, v: Array, segments: Array | None, pattern: Pattern) -> Array:
    """Never run. It has the FLOPs that `mfu` counts: each query with as many keys as one sees."""
    queries, keys, mask = q.shape[1], k.shape[1], None
    if pattern.causal:
        reach = min(pattern.window or keys, queries)
        keys = math.ceil(reach - reach**2 / (2 * queries))
    if segments is not None:
        mask = segments[:, None, :, None] == segments[:, None, None, :keys]
    return jax.nn.dot_product_attention(q, k[:, :keys], v[:, :keys], mask=mask)


def _on_each_device(
    kernel: Kernel, site: Site, qkv: tuple[Array, ...], segments: Array | None, pattern: Pattern
) -> Array:
    """Runs a kernel under `shard_map`, since the compiler would repeat all of it on every device.

    Under sequence parallelism, an all-to-all trades positions for heads: each device gets all the
    positions of a few heads, and so the same work under any mask.
    """
    (q, k, v), lengths = qkv, [x.shape[1] for x in qkv]
    sequence, heads = site.axes.sequence, site.axes.tensor.if_it_divides(q.shape[2])
    if (own := q.shape[2] // heads.width) % sequence.width:
        left = f" that strategy.tensor={heads.width} leaves of its {q.shape[2]}" if heads else ""
        raise UsageError(
            f"strategy.sequence={sequence.width} does not divide the {own} query heads of "
            f"attention{left}. "
            + nearest_widths("sequence", sequence.width, own, site.shards * sequence.width)
        )
    width = sequence.width * heads.width
    k, v = (jnp.repeat(x, width // math.gcd(width, x.shape[2]), 2) for x in (k, v))

    def padded(x: Array) -> Array:
        return jnp.pad(x, ((0, 0), (0, -x.shape[1] % sequence.width), (0, 0), (0, 0)))

    def attend(qkv: list[Array], segments: Array | None) -> Array:
        qkv = jax.lax.all_to_all(qkv, sequence.name, 2, 1, tiled=True) if sequence else qkv
        q, k, v = (x[:, :length] for x, length in zip(qkv, lengths, strict=True))
        out = kernel(q, k, v, segments, pattern)
        return jax.lax.all_to_all(padded(out), sequence.name, 1, 2, tiled=True) if sequence else out

    # Rows that the devices cannot share evenly are padded, where the caller does not see it.
    rows = site.batch_axes if len(q) >= site.shards else None
    given = [padded(x) for x in (q, k, v)], segments
    if rows and (extra := -len(q) % site.shards):
        given = jax.tree.map(lambda x: jnp.pad(x, [(0, extra)] + [(0, 0)] * (x.ndim - 1)), given)
    split = PartitionSpec(rows, sequence.name, heads.name)
    specs = split, PartitionSpec(rows)
    mapped = jax.shard_map(attend, mesh=site.mesh, in_specs=specs, out_specs=split, check_vma=False)
    return mapped(*given)[: len(q), : q.shape[1]]


def _outside_a_trainer(
    q: Array, k: Array, v: Array, segments: Array | None, pattern: Pattern
) -> Array:
    """Attention under an unknown layout, where only a lone device gets a fused kernel."""
    mesh, device = jax.typeof(q).sharding.mesh, jax.devices()[0]
    if (jax.device_count() if mesh.empty else mesh.size) > 1:
        return blockwise.attend(q, k, v, segments, pattern)
    call = _call_of(q, k, segments, pattern)
    on_cuda = kernels.without_cudnn(call, "no GPU is here")
    if device.platform == "gpu":
        on_cuda = kernels.choose(device, call)
    chosen = {"cuda": on_cuda.kernel, "tpu": kernels.for_tpu(call).kernel}
    branches = {
        name: lambda q, k, v, ids, kernel=kernel: _differentiable(kernel)(q, k, v, ids, pattern)
        for name, kernel in (chosen | {"default": blockwise.attend}).items()
    }
    return jax.lax.platform_dependent(q, k, v, segments, **branches)
