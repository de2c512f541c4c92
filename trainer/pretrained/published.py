"""`from_hub`: a decoder with the weights that were published for it."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from flax import nnx
from jax.typing import DTypeLike

from meshfit.console import notice
from meshfit.errors import UsageError, some_of
from meshfit.pretrained import promises
from meshfit.pretrained.adapting import parameters_of
from meshfit.pretrained.architecture import Architecture, architecture_of, read_json
from meshfit.pretrained.decoder import Decoder
from meshfit.pretrained.promises import Promise
from meshfit.trees import Json
from meshfit.weights import hub, names
from meshfit.weights.lazy import Lazy
from meshfit.weights.names import Name

_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def from_hub(
    name_or_folder: epath.PathLike,
    *,
    rngs: nnx.Rngs,
    pretrained: bool = True,
    param_dtype: DTypeLike = jnp.float32,
) -> Decoder:
    """A Llama, Mistral, Qwen 2 or Qwen 3 decoder, for `make_model` to return or hold.

    Args:
        name_or_folder: "org/name" or "org/name@revision" on the Hugging Face Hub, or a folder.
        rngs: The random streams for fresh weights.
        pretrained: With False its weights are drawn afresh, and only `config.json` is read.
        param_dtype: What its weights are kept in. "bfloat16" suits those that stay frozen.
    """
    if not jnp.issubdtype(param_dtype, jnp.floating):
        raise UsageError(f"from_hub: param_dtype={param_dtype!r} must be a type of float.")
    origin = hub.find(name_or_folder)
    size = architecture_of(read_config(origin), origin.name)
    if not pretrained:
        return Decoder(size, origin, jnp.dtype(param_dtype), rngs)
    model = _abstract(size, origin, param_dtype)
    variables, table = parameters_of(model), decoder_names(size, origin)
    weights = None if promises.is_recording() else published_weights(origin, size)
    for path, variable in variables.items():
        like = variable.get_value()
        if weights is None:
            variable.set_value(promises.placeholder(Promise(origin, size, table[path]), like))
        else:
            array = names.read(table[path], weights, like.shape)
            variable.set_value(jnp.asarray(np.asarray(array, like.dtype)))
    return model


def read_config(origin: hub.Origin) -> Json:
    if file := origin.file(hub.CONFIG):
        return read_json(file)
    fix = "Give a model in the format that save_pretrained writes."
    if origin.file("adapter_config.json"):
        fix = "It is an adapter: merge it into its base model, as --format hub does."
    elif origin.commit is None and origin.file("snapshots"):
        fix = "Give one of the folders in its snapshots."
    raise UsageError(f"{origin.name} has no {hub.CONFIG}. {fix}")


def _abstract(size: Architecture, origin: hub.Origin, dtype: DTypeLike = jnp.float32) -> Decoder:
    return jax.eval_shape(lambda: Decoder(size, origin, jnp.dtype(dtype), nnx.Rngs(0)))


def decoder_shapes(size: Architecture, origin: hub.Origin) -> dict[str, tuple[int, ...]]:
    return {path: x.shape for path, x in parameters_of(_abstract(size, origin)).items()}


def decoder_names(size: Architecture, origin: hub.Origin) -> dict[str, Name]:
    shapes, table = decoder_shapes(size, origin), {}
    for path in shapes:
        module, _, leaf = path.replace("layers/", "layers/{i}/").rpartition("/")
        prefix = module if module == "lm_head" else f"model/{module}"
        ending = {"kernel": "weight.T", "bias": "bias"}.get(leaf, "weight")
        table[f"{module}/{leaf}"] = f"{prefix.replace('/', '.')}.{ending}"
    return names.resolve(table, shapes)


def published_weights(origin: hub.Origin, size: Architecture) -> dict[str, Lazy]:
    """Opens a decoder's published weights, and checks that none is missing."""
    weights = origin.weights()
    if "embed_tokens.weight" in weights:  # Saved without its head.
        weights = {n if n == _HEAD else f"model.{n}": array for n, array in weights.items()}
    if size.is_tied and _HEAD in weights:
        head = weights.pop(_HEAD)
        _require_tied(head, weights.setdefault(_EMBEDDING, head), origin)
    wanted = [one for name in decoder_names(size, origin).values() for one in name.published]
    if absent := [name for name in wanted if name not in weights]:
        raise UsageError(
            f"The weights of {origin.name} have no {some_of(absent, 3)}, which its config calls "
            "for. Fetch both again, or choose a copy that is whole and not quantised."
        )
    if extra := sorted(n for n in weights.keys() - wanted if not n.endswith("inv_freq")):
        notice(f"Unused in the weights of {origin.name}: {some_of(extra)}.")
    return weights


def _require_tied(head: Lazy, table: Lazy, origin: hub.Origin) -> None:
    rows = slice(0, min(head.shape[0], 256))
    if head.shape != table.shape or not np.array_equal(head[rows], table[rows]):
        raise UsageError(
            f"The config of {origin.name} has tie_word_embeddings=True, but its weights have a "
            f"different {_HEAD}. In a copy of it, set that field to false."
        )


def keep_promises(due: Mapping[str, Promise], shapes: names.Shapes) -> dict[str, Lazy]:
    """The lazy array for each path in `due`, read from the model that was promised."""
    models = dict.fromkeys((promise.origin, promise.size) for promise in due.values())
    weights = {model: published_weights(*model) for model in models}
    return {
        path: names.read(promise.name, weights[promise.origin, promise.size], shapes[path])
        for path, promise in due.items()
    }
