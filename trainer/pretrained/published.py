"""`from_hub`: a published model, with its weights."""

from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from flax import nnx
from jax.typing import DTypeLike

from meshfit.errors import UsageError
from meshfit.pretrained import promises, weight_files
from meshfit.pretrained.architecture import Published, architecture_of, with_arguments
from meshfit.pretrained.fields import read_json
from meshfit.pretrained.promises import Promise
from meshfit.trees import Json, PyTree, path_of
from meshfit.weights import hub
from meshfit.weights.adapters import ADAPTER_CONFIG


def from_hub(
    name_or_folder: epath.PathLike,
    *,
    rngs: nnx.Rngs,
    labels: int | None = None,
    vocabulary: int | None = None,
    pretrained: bool = True,
    param_dtype: DTypeLike = jnp.float32,
) -> Published:
    """A published decoder, text encoder or vision model, for `make_model` to return or hold.

    Args:
        name_or_folder: "org/name" or "org/name@revision" on the Hugging Face Hub, or a folder.
        rngs: The random streams for fresh weights and dropout.
        labels: Gives it a classification head: the published one if that has this size.
        vocabulary: Grows its token tables to this many rows, each new one the mean of the old.
        pretrained: With False its weights are drawn afresh, and only `config.json` is read.
        param_dtype: What its weights are kept in. "bfloat16" suits those that stay frozen.
    """
    if not jnp.issubdtype(param_dtype, jnp.floating):
        raise UsageError(f"from_hub: param_dtype={param_dtype!r} must be a type of float.")
    origin = hub.find(name_or_folder)
    size = with_arguments(architecture_of(read_config(origin), origin.name), labels, vocabulary)

    def build(rngs: nnx.Rngs) -> Published:
        with nnx.use_eager_sharding(False):
            return size.model(size, origin, param_dtype=jnp.dtype(param_dtype), rngs=rngs)

    def made_afresh(key: jax.Array, paths: Collection[str]) -> PyTree:
        """The compiler drops the rest of the model."""
        return {
            path: x[...] for path, x in _variables(build(nnx.Rngs(key))).items() if path in paths
        }

    if not pretrained:
        return build(rngs)
    model = jax.eval_shape(lambda: build(nnx.Rngs(0)))
    variables, table = _variables(model), weight_files.names_of(size)
    if fresh := tuple(path for path in variables if path not in table or size.is_in_head(path)):
        for path, value in jax.jit(made_afresh, static_argnums=1)(rngs.params(), fresh).items():
            variables[path].set_raw_value(value)
    due = {path: Promise(origin, size, path) for path in table}
    if promises.is_recording():
        for path, promise in due.items():
            like = variables[path].get_value()
            value = like if path in fresh else jnp.zeros(like.shape, like.dtype)
            variables[path].set_value(promises.placeholder(promise, value))
        return model
    for path, array in promises.kept(due).items():
        variables[path].set_value(jnp.asarray(np.asarray(array, variables[path].get_value().dtype)))
    return model


def _variables(model: nnx.Module) -> dict[str, nnx.Variable]:
    return {path_of(*keys): x for keys, x in nnx.iter_graph(model) if isinstance(x, nnx.Variable)}


def read_config(origin: hub.Origin) -> Json:
    if file := origin.file(hub.CONFIG):
        return read_json(file)
    fix = "Give a model in the format that save_pretrained writes."
    if origin.file(ADAPTER_CONFIG):
        fix = "It is an adapter: give from_hub its base model, and set init_from to it."
    elif origin.commit is None and origin.file("snapshots"):
        fix = "Give one of the folders in its snapshots."
    raise UsageError(f"{origin.name} has no {hub.CONFIG}. {fix}")
