"""The ways in which a batch can go through the user's code. `analysis/` chooses among them."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax

from meshfit.model.site import Site
from meshfit.trees import Batch, Example

# Calls `function(batch, cutter)` with the work cut into microbatches: `cut(function, batch, site)`.
Cut = Callable[[Callable[[Batch, Any], Any], Batch, Site], Any]


@dataclasses.dataclass(frozen=True)
class Call:
    """One of the trainer's methods on a batch of a certain shape."""

    method: Literal["loss", "outputs"]
    training: bool
    structure: jax.tree_util.PyTreeDef
    fields: tuple[jax.ShapeDtypeStruct, ...]  # Of one example.
    rows: int
    # How it is wanted: in so many microbatches; mapped over so many devices, as under pmap, or 0
    # for global arrays; and whether those are a pipeline's stages.
    microbatches: int = 1
    mapped_over: int = 0
    is_pipeline: bool = False

    @classmethod
    def of(cls, method: Any, training: bool, example: Example, rows: int) -> "Call":
        leaves, structure = jax.tree.flatten(example)
        fields = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves)
        return cls(method, training, structure, fields, rows)

    def alone(self) -> "Call":
        """The same method and batch, with no wish for how it is run."""
        return Call(self.method, self.training, self.structure, self.fields, self.rows)

    def batch(self) -> Batch:
        shapes = [jax.ShapeDtypeStruct((self.rows, *x.shape), x.dtype) for x in self.fields]
        return jax.tree.unflatten(self.structure, shapes)


def example_in(block: Batch) -> Example:
    """The shapes of one example of a block, whose arrays have the axes (shard, step, row, ...)."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[3:], x.dtype), block)


@dataclasses.dataclass(frozen=True)
class Route:
    """How a `Call` is run. The default, the whole batch at once, is right for any code.

    Attributes:
        is_mapped: Each device runs the code on its own rows, as under pmap.
        accumulates: The code is called once for each of this many microbatches.
        carried: The variables that go from one of those to the next: the batch statistics.
        has_fixed_weights: Whether the loss's denominators follow from the batch's shape alone.
        cut: On the exact path, what cuts the model's calls into microbatches.
        prints: Whether the code has side effects, which a step must have only once.
        note: Why the exact path is taken and what it costs, if a quicker one was wanted.
    """

    rows: int
    is_mapped: bool = False
    accumulates: int = 1
    carried: tuple[str, ...] = ()
    has_fixed_weights: bool = False
    cut: Cut | None = None
    note: str = ""
    prints: bool = False
