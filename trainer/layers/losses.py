"""Cross-entropy over a large vocabulary, a chunk of the positions at a time."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import errors
from jax import Array
from jax.extend import core
from jax.typing import ArrayLike, DTypeLike

from meshfit.errors import UsageError
from meshfit.model import policy as policies
from meshfit.model import site as sites
from meshfit.trees import promotable, wide

Head = Callable[[Array], Array]
# Each chunk adds to the whole of the head's gradient, so more of them cost time.
_MOST_CHUNKS = 32
# With no more logits than this in a row, there is nothing worth saving.
_FEWEST_LOGITS = 2**17
# On a CPU a chunk has this many positions, or as many as make its logits as large as the head.
_CPU_POSITIONS = 1024


def cross_entropy(head: Head, hidden: ArrayLike, labels: ArrayLike) -> Array:
    """The loss of `head(hidden)` at each position, in the shape of `labels`.

    The logits are computed a chunk of positions at a time, and again in the backward pass.

    Args:
        head: Gives the logits. It must treat each position alone, and change no state.
        hidden: Hidden states, with the axes (batch, length, width).
        labels: An integer for each position. A negative one gives 0, and too large a one NaN.
    """
    hidden, labels = promotable(hidden), jnp.asarray(labels)
    if not (labels.size and labels.ndim and labels.shape == hidden.shape[:-1]):
        raise UsageError(
            f"cross_entropy got hidden {hidden.shape} and labels {labels.shape}. Give hidden the "
            "axes (batch, length, width), and one label for each position."
        )
    if labels.dtype.kind not in "iu":
        raise UsageError(f"cross_entropy got {labels.dtype} labels. Give each as an integer class.")
    if (policy := policies.active.get()) and policy.cutter:
        arguments = head, hidden, labels
        return policy.cutter.call(cross_entropy, arguments, lambda: _chunked(*arguments))
    return _chunked(head, hidden, labels)


def _chunked(head: Head, hidden: Array, labels: Array) -> Array:
    site = sites.current.value
    if site and site.device is None:
        return _losses(_logits(head, hidden), labels)  # Only analysed: its FLOPs count once.
    # A real call, which the compiler drops: a Linen head makes its parameters in its first.
    classes = _logits(head, hidden[..., :1, :]).shape[-1]
    length, most = labels.shape[-1], _MOST_CHUNKS
    if site and site.device.platform == "cpu" and not site.is_sketch:
        # Each chunk repacks the whole head, which dwarfs a matmul of few positions.
        positions = labels.size // (site.shards * site.axes.sequence.width)
        most = min(most, max(1, positions // min(hidden.shape[-1], _CPU_POSITIONS)))
    count = _count(length, classes, site.axes.sequence.width if site else 1, most)
    if count == 1:
        return _losses(_logits(head, hidden), labels)

    inputs, targets = (_chunks(x, labels.ndim - 1, count) for x in (hidden, labels))
    traced = _trace(head, inputs[0])
    if _uses_float8(traced.jaxpr):
        return _losses(_logits(head, hidden), labels)  # Its scales would add up over chunks.
    pure_head = _with_gathered_weights(traced, classes, site)
    one_chunk = jax.checkpoint(lambda x, y: _losses(pure_head(x), y), prevent_cse=False)
    losses = jnp.moveaxis(jax.lax.map(lambda pair: one_chunk(*pair), (inputs, targets)), 0, -1)
    return losses.reshape(*labels.shape[:-1], -1)[..., :length]


def _uses_float8(jaxpr: core.Jaxpr) -> bool:
    dtypes = (str(getattr(v.aval, "dtype", "")) for e in jaxpr.eqns for v in e.outvars)
    inner = map(_uses_float8, core.subjaxprs(jaxpr))
    return any(dtype.startswith("float8") for dtype in dtypes) or any(inner)


def _count(length: int, classes: int, width: int, most: int) -> int:
    """How many chunks, when `width` devices share the length."""
    own = -(-length // width)
    most = min(most, own, -(-own * classes // _FEWEST_LOGITS))
    # Unless the chunks divide a device's positions, some have to move to the next device.
    even = (n for n in range(most, most // 2, -1) if own % n == 0)
    return next(even, most) if width > 1 else most


def _chunks(array: Array, axis: int, count: int) -> Array:
    """Puts position i in chunk i mod `count`, on a new first axis, so no row leaves its device."""
    before, length, after = array.shape[:axis], array.shape[axis], array.shape[axis + 1 :]
    if extra := -length % count:
        # Real positions again, since made-up ones could give the head a NaN gradient.
        array = jnp.concatenate([array, jax.lax.slice_in_dim(array, 0, extra, axis=axis)], axis)
    return jnp.moveaxis(array.reshape(*before, -1, count, *after), axis + 1, 0)


def _logits(head: Head, hidden: Array) -> Array:
    logits = head(hidden)
    if getattr(logits, "shape", ())[:-1] != hidden.shape[:-1]:
        raise UsageError(
            f"cross_entropy: head turned {hidden.shape} into {jax.tree.map(jnp.shape, logits)}. "
            "It must give one array of logits, and change the last axis only."
        )
    return logits


def _losses(logits: Array, labels: Array) -> Array:
    logits = logits.astype(wide(logits.dtype))
    labels, classes = labels.astype(int), logits.shape[-1]
    # Not a gather, whose gradient is a scatter that neither fuses nor splits over the classes.
    chosen = jnp.where(jnp.arange(classes) == labels[..., None], logits, 0).sum(-1)
    losses = jnp.where(labels < classes, jax.nn.logsumexp(logits, -1) - chosen, jnp.nan)
    return jnp.where(labels < 0, 0, losses)


def _trace(head: Head, chunk: Array) -> core.ClosedJaxpr:
    try:
        # Each chunk is recomputed anyway, and `nnx.remat` cannot take a module that is closed over.
        with policies.changed(remat=frozenset(), cutter=None):
            return jax.make_jaxpr(functools.partial(_logits, head))(chunk)
    except errors.TraceContextError:
        raise UsageError(
            "cross_entropy: head changes state or draws random numbers, as BatchNorm and dropout "
            "do. Apply those layers to hidden first, and leave the last linear layer to head."
        ) from None


def _with_gathered_weights(traced: core.ClosedJaxpr, classes: int, site: sites.Site | None) -> Head:
    """The head, with its sharded weights all-gathered now instead of once for each chunk."""
    gathered = {}
    for i, weight in enumerate(traced.consts if site and site.is_global else ()):
        if site and classes in weight.shape and jnp.issubdtype(weight.dtype, jnp.floating):
            axes: list[str | None] = [None] * weight.ndim  # A tensor group shares out the classes.
            axes[weight.shape.index(classes)] = site.axes.tensor.if_it_divides(classes).name
            rounded = jax.lax.stop_gradient(weight).astype(dtype_in_use(traced, i))
            gathered[i] = site.constrain((weight, rounded), *axes)

    def call(x: Array) -> Array:
        given = enumerate(traced.consts)
        weights = [_stand_in(*gathered[i]) if i in gathered else weight for i, weight in given]
        return jax.core.eval_jaxpr(traced.jaxpr, weights, x)[0]

    return call


def dtype_in_use(traced: core.ClosedJaxpr, index: int) -> DTypeLike:
    """The dtype of a trace's captured weight, or the 16-bit one that every use casts it to."""
    weight = traced.jaxpr.constvars[index]
    dtypes = {
        use.params["new_dtype"] if use.primitive.name == "convert_element_type" else None
        for use in traced.eqns
        if any(variable is weight for variable in use.invars)
    }
    halves = (x for x in (jnp.bfloat16, jnp.float16) if dtypes == {jnp.dtype(x)})
    return next(halves, None) or traced.consts[index].dtype


@jax.custom_jvp
def _stand_in(weight: Array, rounded: Array) -> Array:
    """Has the value of `rounded`, which alone is held, and passes its gradient to `weight`."""
    return rounded.astype(weight.dtype)


_stand_in.defjvp(lambda primals, tangents: (_stand_in(*primals), tangents[0]))
