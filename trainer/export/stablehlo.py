"""`outputs` as a StableHLO program that holds its weights, and takes any number of rows."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from meshfit import trees
from meshfit.analysis.analysis import Analysis
from meshfit.errors import UsageError
from meshfit.export.owning import Claim
from meshfit.export.pieces import Pieces
from meshfit.export.writing import on_the_lead, write_file
from meshfit.model.site import Site
from meshfit.step import jaxprs
from meshfit.step.objective import Inputs, Objective
from meshfit.step.program import Program
from meshfit.step.random_keys import Purpose, random_key
from meshfit.step.routes import Call
from meshfit.trees import Example
from meshfit.units import format_bytes

PLATFORMS = ("cpu", "cuda", "tpu")
# JAX's container holds under 2 GiB, and the program needs some of that.
MOST_BYTES = 2**31 - 2**26


class _AnyDevice(NamedTuple):
    """For a CPU, layers choose plain XLA, which runs anywhere."""

    platform: str = "cpu"
    device_kind: str = "cpu"


def write_stablehlo(
    pieces: Pieces, program: Program, example: Example, step: int, out: str, claim: Claim
) -> str:
    """Returns what the program takes, in words."""
    call = Call.of("outputs", False, example, max(program.config.batch_size, 2))
    if cause := Analysis(program.methods, program.spec, program.config).why_not_in_parts(call, 1):
        raise UsageError(
            f"--format stablehlo computes each row alone, but outputs() may read other rows of the "
            f"batch: {cause}. Leave that part to the caller."
        )
    one_row = _row_function(program, step)
    shapes = {n: jax.ShapeDtypeStruct(x.shape, x.dtype) for n, x in pieces.arrays.items()}
    jaxpr = jax.make_jaxpr(one_row)(shapes, example, np.int32(0)).jaxpr
    behind = jaxprs.inputs_behind(jaxpr, range(len(jaxpr.outvars)))
    used, fields, _ = jax.tree.unflatten(jax.tree.structure((shapes, example, 0)), behind)
    taken = example
    if isinstance(example, Mapping):  # So that the caller needs no labels.
        taken = {k: x for k, x in example.items() if any(jax.tree.leaves(fields[k]))} or example

    keys = [name for name, array in pieces.arrays.items() if trees.is_key(array)]
    arrays = pieces.named([n for n in shapes if used[n] and n not in keys], {}, merge=False)
    if (size := sum(trees.total_bytes(piece) for piece in arrays)) > MOST_BYTES:
        raise UsageError(
            f"The weights take {format_bytes(size)}, and a StableHLO file holds "
            f"{format_bytes(MOST_BYTES)}. Use --dtype bfloat16, or another --format."
        )
    weights = on_the_lead(arrays)
    streams = {n: jax.device_get(jax.random.key_data(pieces.arrays[n])) for n in keys}

    def serve(given: Any) -> Any:
        batch = given if _is_plain(taken) else trees.map_named(lambda n, _: given[n], taken)
        held = {n: jax.random.wrap_key_data(x) for n, x in streams.items()}
        held |= {n: jnp.asarray(x).astype(shapes[n].dtype) for n, x in weights.items()}
        held |= {n: jnp.zeros(x.shape, x.dtype) for n, x in shapes.items() if n not in held}
        rows = jnp.arange(jax.tree.leaves(batch)[0].shape[0])

        def row(fields: Any, index: jax.Array) -> Any:
            if taken is not example:
                fields = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), example) | fields
            return one_row(held, fields, index)

        return _portable(jax.vmap(row)(batch, rows))

    inputs = _portable(taken)

    def write(file: Path) -> None:
        (rows,) = jax.export.symbolic_shape("batch")
        batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape), x.dtype), inputs)
        exported = jax.export.export(jax.jit(serve), platforms=PLATFORMS)(batch)
        # The container is read by offsets from its start, so what follows it does no harm.
        file.write_bytes(exported.serialize() + claim.stamp.encode())

    write_file(out, claim, write)
    return str(
        jax.tree.map(lambda x: f"{x.dtype}[{', '.join(map(str, ('batch', *x.shape)))}]", inputs)
    )


def _is_plain(tree: Any) -> bool:
    if type(tree) in (dict, list, tuple):
        return all(map(_is_plain, tree.values() if isinstance(tree, dict) else tree))
    return tree is None or jax.tree_util.all_leaves([tree])


def _portable(tree: Any) -> Any:
    """The caller will not have the user's classes, so a tree with any becomes a dict by path."""
    return tree if _is_plain(tree) else trees.named(tree)


def _row_function(program: Program, step: int) -> Any:
    """The user's code sees a batch of one row, so it may take `len` of it, as with any other."""
    objective = Objective(program.methods, program.spec, program.config, Site(_AnyDevice()))

    def one_row(arrays: Any, example: Any, index: jax.Array) -> Any:
        key = random_key(program.config.seed, Purpose.EVALUATE, index)
        batch = jax.tree.map(lambda x: x[None], example)
        inputs = Inputs(batch, jnp.int32(step), key, training=False)
        return jax.tree.map(lambda x: x[0], objective.outputs(arrays, inputs))

    return one_row
