"""`Stack`: a scan over layers, whose arrays share a leading layer axis."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import errors, nnx

from meshfit.configs.values import read_argument, whole
from meshfit.errors import UsageError
from meshfit.layers import pipeline
from meshfit.model import policy as policies
from meshfit.model import site as sites
from meshfit.model.interception import is_closed_over
from meshfit.model.spec import claim_plain_arrays
from meshfit.model.stacked import LAYERS, Stacked, as_block
from meshfit.trees import PyTree, promotable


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
        make = functools.partial(_made, make_block)
        blocks = nnx.vmap(make, transform_metadata={nnx.PARTITION_NAME: None})(rngs.split(count))
        vars(self).update(vars(blocks))  # `as_block` undoes this.
        self.block_class, self.block_count = type(blocks), count

    def __call__(self, x: PyTree, *per_row: PyTree, **shared: PyTree) -> PyTree:
        """Calls `x = block(x, *per_row, **shared)` for each layer. `x` keeps its shape and dtype.

        Arrays in `per_row` have the rows of `x`, such as positions. Those in `shared` do not.
        """
        x = jax.tree.map(promotable, x)
        _check_rows(x, per_row)
        if (policy := policies.active.get()) is None:
            return self._run(x, per_row, shared)
        policy.note_traffic("stages", x)
        with policies.changed(repeats=policy.repeats * self.block_count):
            return self._run(policy.pinned(x), per_row, shared)

    def _run(self, x: PyTree, per_row: PyTree, shared: PyTree) -> PyTree:
        site = sites.current.value
        layers = functools.partial(_run_layers, shared, is_closed_over(self))
        if site and site.axes.stages and site.parts and nnx.state(self, nnx.Param):
            return pipeline.run(self, layers, x, per_row, site)
        x, written = layers(*nnx.split(self), x, per_row, self.block_count)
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
    if isinstance(block, Stacked):
        raise UsageError(
            "Stack: make_block returned a Stack. Hold the inner one in a module of your own, or "
            "in nnx.Sequential."
        )
    if taken := sorted(vars(block).keys() & Stacked.__annotations__):
        raise UsageError(
            f"Stack keeps the name {taken[0]!r} for itself, and {type(block).__name__} has such an "
            "attribute. Rename it, or hold that module inside another."
        )
    claim_plain_arrays(block)
    return block


def _check_rows(x: PyTree, per_row: PyTree) -> None:
    shape = jax.tree.leaves(x)[0].shape
    for array in jax.tree.leaves(per_row):
        if hasattr(array, "shape") and array.shape[:1] != shape[:1]:
            raise UsageError(
                f"Stack got a positional array of shape {array.shape} beside x of shape {shape}. "
                "Give it the rows of x, or pass it by keyword if all rows share it."
            )


def _run_layers(
    shared: PyTree,
    is_fixed: bool,
    graph: nnx.GraphDef,
    state: nnx.State,
    x: PyTree,
    per_row: PyTree,
    count: int,
) -> tuple[PyTree, nnx.State]:
    """The result of `count` layers, and the variables that they wrote.

    `is_fixed` says that a JAX transform has captured the stack, so that nothing can be written.
    """
    layer = functools.partial(_run_layer, graph, per_row, shared, is_fixed)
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


def _run_layer(
    graph: nnx.GraphDef,
    per_row: PyTree,
    shared: PyTree,
    is_fixed: bool,
    x: PyTree,
    state: nnx.State,
) -> tuple[PyTree, nnx.State]:
    layer = nnx.merge(graph, state, copy=True)
    run = functools.partial(as_block(layer), x, *per_row, **shared)
    try:
        # Captured in its turn, the layer is not written back by remat either.
        y = jax.jit(lambda: run())() if is_fixed else run()
    except errors.TraceContextError as error:
        if is_fixed:
            raise
        raise UsageError(
            "A block in a Stack changes a module or draws from rngs that it does not hold. Give "
            "the block its own in make_block, as in nnx.Dropout(rate, rngs=rngs)."
        ) from error
    if (got := jax.tree.map(jnp.shape, y)) != (given := jax.tree.map(jnp.shape, x)):
        raise UsageError(
            f"Stack: {layer.block_class.__name__} turned {given} into {got}. Each block feeds the "
            "next, so it must return x alone, in the shape that it came in."
        )
    return jax.tree.map(_like, y, x), assigned(layer, state)


def assigned(module: nnx.Module, state: nnx.State) -> nnx.State:
    """The variables of `module` that were assigned since it was merged from `state`.

    Flax hands on the very arrays of the others, so that they are told apart by identity.
    """
    before = {path: set(map(id, jax.tree.leaves(v))) for path, v in nnx.to_flat_state(state)}
    after = nnx.to_flat_state(nnx.state(module))
    return nnx.from_flat_state(
        (path, v) for path, v in after if set(map(id, jax.tree.leaves(v))) != before.get(path)
    )


def _like(y: jax.Array, x: jax.Array) -> jax.Array:
    if jnp.issubdtype(y.dtype, jnp.inexact) and not jnp.issubdtype(x.dtype, jnp.inexact):
        raise UsageError(f"Stack: a block turned {x.dtype} into {y.dtype}. Give it x as floats.")
    return y.astype(x.dtype)
