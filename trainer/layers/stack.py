"""Many like blocks as one, scanned over a leading layer axis."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import errors, nnx

from meshfit.configs.values import read_argument, whole
from meshfit.errors import UsageError
from meshfit.layers import pipeline
from meshfit.model import policy as policies
from meshfit.model import site as sites
from meshfit.model.spec import claim_plain_arrays
from meshfit.model.stacked import LAYERS, Stacked, as_block
from meshfit.trees import promotable


class Stack(Stacked):
    """`count` blocks from `make_block(rngs)`, which run one after another and compile once.

    Its parameters have the paths of one block's, with a leading layer axis. Each layer has weights
    and random draws of its own.
    """

    def __init__(
        self, make_block: Callable[[nnx.Rngs], nnx.Module], count: int, *, rngs: nnx.Rngs
    ) -> None:
        count = read_argument("Stack: count", count, whole(1))
        if isinstance(make_block, nnx.Module) or not callable(make_block):
            raise UsageError(
                f"Stack got a {type(make_block).__name__} for make_block. Give a function that "
                "makes a block, as in Stack(lambda rngs: Block(width, rngs), count, rngs=rngs)."
            )
        make = nnx.vmap(
            lambda own: _made(make_block, own), transform_metadata={nnx.PARTITION_NAME: None}
        )
        blocks = make(rngs.split(count))
        vars(self).update(vars(blocks))
        self.block_class, self.block_count = type(blocks), count

    def __call__(self, x: Any, *per_row: Any, **shared: Any) -> Any:
        """Calls `x = block(x, *per_row, **shared)` for each layer. `x` keeps its shape and dtype.

        Arrays in `per_row` have the rows of `x`, such as positions. Those in `shared` do not.
        """
        x = jax.tree.map(promotable, x)
        _check_rows(x, per_row)
        if (policy := policies.active.get()) is None:
            return self._run(x, per_row, shared)
        policy.hand("stages", x)
        with policies.changed(repeats=policy.repeats * self.block_count):
            return self._run(policy.pinned(x), per_row, shared)

    def _run(self, x: Any, per_row: Any, shared: Any) -> Any:
        site = sites.current.value
        if site and site.axes.stages and site.parts and nnx.state(self, nnx.Param):
            return pipeline.run(self, functools.partial(_run_layers, shared), x, per_row, site)
        x, written = _run_layers(shared, *nnx.split(self), x, per_row, self.block_count)
        nnx.update(self, written)
        return x


def _made(make_block: Callable[[nnx.Rngs], nnx.Module], rngs: nnx.Rngs) -> nnx.Module:
    try:
        block = make_block(rngs)
    except errors.TraceContextError:
        raise UsageError(
            "Stack: make_block draws from rngs that are not its own argument. Write "
            "lambda rngs: Block(..., rngs=rngs), so that each layer gets its own."
        ) from None
    if not (isinstance(block, nnx.Module) and callable(block)):
        raise UsageError(
            f"Stack: make_block returned a {type(block).__name__}. Return an nnx.Module that can "
            "be called."
        )
    if taken := sorted(vars(block).keys() & Stacked.__annotations__):
        raise UsageError(
            f"Stack keeps the name {taken[0]!r} for itself, and {type(block).__name__} has such an "
            "attribute. Rename it, or hold that module inside another."
        )
    claim_plain_arrays(block)
    return block


def _check_rows(x: Any, per_row: Any) -> None:
    rows = jax.tree.leaves(x)[0].shape[:1]
    for array in jax.tree.leaves(per_row):
        if hasattr(array, "shape") and array.shape[:1] != rows:
            raise UsageError(
                f"Stack got a positional array of shape {array.shape} beside x of shape "
                f"{jax.tree.leaves(x)[0].shape}. Give it the rows of x, or pass it by keyword if "
                "all rows share it."
            )


def _run_layers(shared: Any, graph: Any, state: Any, x: Any, per_row: Any, count: int) -> Any:
    def layer(x: Any, own: Any) -> Any:
        return _run_layer(graph, shared, own, x, per_row)

    site, policy = sites.current.value, policies.active.get()
    if not (site and site.parts is None and policy and policy.offloads and policy.remat):
        with jax.named_scope(LAYERS):
            return jax.lax.scan(layer, x, state, count)
    # XLA cannot offload from a loop inside another, and a pipeline is one.
    leaves, structure = jax.tree.flatten(state)
    written = []
    for own in zip(*map(jnp.unstack, leaves), strict=True):
        x, changes = layer(x, jax.tree.unflatten(structure, own))
        written.append(changes)
    return x, jax.tree.map(lambda *each: jnp.stack(each), *written)


def _run_layer(graph: Any, shared: Any, state: nnx.State, x: Any, per_row: Any) -> Any:
    """One block's result, and the part of its state that it wrote."""
    layer = nnx.merge(graph, state, copy=True)
    try:
        y = as_block(layer)(x, *per_row, **shared)
    except errors.TraceContextError as error:
        raise UsageError(
            "A block in a Stack changes a module or draws from rngs that it does not hold. Give "
            "the block its own in make_block, as in nnx.Dropout(rate, rngs=rngs)."
        ) from error
    if (got := jax.tree.map(jnp.shape, y)) != (given := jax.tree.map(jnp.shape, x)):
        raise UsageError(
            f"Stack: {layer.block_class.__name__} turned {given} into {got}. Each block feeds the "
            "next, so it must return x alone, in the shape that it came in."
        )
    before = {path: set(map(id, jax.tree.leaves(v))) for path, v in nnx.to_flat_state(state)}
    written = [
        (path, value)
        for path, value in nnx.to_flat_state(nnx.state(layer))
        if set(map(id, jax.tree.leaves(value))) != before.get(path)
    ]
    return jax.tree.map(_like, y, x), nnx.from_flat_state(written)


def _like(y: jax.Array, x: jax.Array) -> jax.Array:
    if jnp.issubdtype(y.dtype, jnp.inexact) and not jnp.issubdtype(x.dtype, jnp.inexact):
        raise UsageError(f"Stack: a block turned {x.dtype} into {y.dtype}. Give it x as floats.")
    return y.astype(x.dtype)
