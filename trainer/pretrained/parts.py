"""The layers and functions that all families share."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from meshfit.errors import UsageError, some_of
from meshfit.pretrained.architecture import Architecture
from meshfit.pretrained.fields import Fields
from meshfit.trees import PyTree, wide

# Sharding annotations of column- and row-parallel kernels. A pair needs one all-reduce.
COLUMNS, ROWS, WHOLE = ("fsdp", "tensor"), ("tensor", None), (None, None)
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh"), jax.nn.gelu),
    **dict.fromkeys(("silu", "swish"), jax.nn.silu),
    "relu": jax.nn.relu,
}
# A scan stores every intermediate result of every layer, where XLA would otherwise fuse most away.
# Of a function that costs next to nothing to compute again, this keeps only the inputs.
recomputed = functools.partial(jax.checkpoint, prevent_cse=False)


def read_activation(fields: Fields, name: str, default: str) -> str:
    if (given := fields.given.get(name) or default) not in list(ACTIVATIONS):
        raise fields.refusal(name, f" (it has {some_of(ACTIVATIONS, len(ACTIVATIONS))})")
    return given


def linear(
    size: Architecture, inputs: int, outputs: int, axes: tuple, biased: bool = True, **options: Any
) -> nnx.Linear:
    """A linear layer whose kernel has the sharding annotation `axes`."""
    init = nnx.with_partitioning(nnx.initializers.normal(size.init_stddev), axes)
    options |= {"use_bias": biased, "promote_dtype": _promote, "kernel_init": init}
    return nnx.Linear(inputs, outputs, **options)


def _promote(arrays: PyTree, /, *, dtype: DTypeLike | None = None, inexact: bool = True) -> PyTree:
    """Casts only if `dtype` is set. Widening a 16-bit kernel would keep a copy for the gradient."""
    return arrays if dtype is None else dtypes.promote_dtype(arrays, dtype=dtype)


def tensor_axis(rows: int) -> str | None:
    """A table of an odd size is kept whole, rather than rule out tensor parallelism."""
    return "tensor" if rows % 16 == 0 else None


def embedding(
    size: Architecture, rows: int, width: int, axis: str | None = None, **options: Any
) -> nnx.Embed:
    init = nnx.with_partitioning(nnx.initializers.normal(size.init_stddev), (axis, None))
    dtype = wide(options["param_dtype"])
    return nnx.Embed(rows, width, dtype=dtype, embedding_init=init, **options)


def look_up(table: nnx.Embed, indices: Array, padding: int | None) -> Array:
    """As in PyTorch, the row of `padding` gets no gradient here."""
    x = table(indices)
    if padding is None:
        return x
    return jnp.where((indices == padding)[..., None], jax.lax.stop_gradient(x), x)


def dropout(rate: float, rngs: nnx.Rngs) -> nnx.Dropout:
    """One that is off until a trainer turns it on. At a rate of 0 it takes no key from `rngs`."""
    return nnx.Dropout(rate, deterministic=True, rngs=rngs if rate else None)


def is_on(layer: nnx.Dropout) -> bool:
    return bool(layer.rate) and not layer.deterministic


def attend_with_dropout(
    qkv: tuple[Array, ...], seen: Array | None, scale: float, drop: nnx.Dropout
) -> Array:
    """Attention with its weights held whole, which no fused kernel can drop alike on every layout.

    `seen` has the axes (row, query, key).
    """
    q, k, v = (jnp.repeat(x, qkv[0].shape[2] // x.shape[2], 2) for x in qkv)
    scores = scale * jnp.einsum("rqhd,rkhd->rhqk", q, k).astype(wide(q.dtype))
    weights = jax.nn.softmax(scores if seen is None else jnp.where(seen[:, None], scores, -1e30))
    return jnp.einsum("rhqk,rkhd->rqhd", drop(weights).astype(v.dtype), v)


def as_tokens(tokens: ArrayLike) -> Array:
    tokens = jnp.asarray(tokens)
    if tokens.ndim != 2 or tokens.dtype.kind not in "iu":
        raise UsageError(
            f"The model got tokens of {tokens.dtype}{list(tokens.shape)}. Give it integers with "
            "the axes (batch, length)."
        )
    return tokens


def as_images(images: ArrayLike, *shape: int | None) -> Array:
    """`shape` is the height, the width and the channels, each None if any will do."""
    images = jnp.asarray(images)
    fits = images.ndim == 4 and all(
        a in (None, b) for a, b in zip(shape, images.shape[1:], strict=True)
    )
    if not (fits and jnp.issubdtype(images.dtype, jnp.floating)):
        axes = ", ".join(
            str(n or name) for n, name in zip(shape, ("height", "width", ""), strict=True)
        )
        raise UsageError(
            f"The model got images of {images.dtype}{list(images.shape)}. Give it floats with the "
            f"axes (batch, {axes}), normalised as its preprocessor_config.json says."
        )
    return images
