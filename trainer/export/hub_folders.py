"""Writes the folder that `transformers` loads."""

import dataclasses
import functools
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from etils import epath

from meshfit.console import notice
from meshfit.errors import UsageError
from meshfit.export.drafts import drafted
from meshfit.export.models import Model, companions, find_model
from meshfit.export.owning import Claim
from meshfit.export.pieces import Pieces
from meshfit.export.writing import Piece
from meshfit.pretrained import published, weight_files
from meshfit.pretrained.architecture import Architecture
from meshfit.pretrained.pretrained_spec import PretrainedSpec
from meshfit.trees import Json
from meshfit.weights import hub, lazy, origins, tensor_files
from meshfit.weights.lazy import Lazy


def write_hub(pieces: Pieces, paths: list[str], out: Path, claim: Claim, step: int) -> int:
    """Writes a model for `transformers`, with adapters merged. Returns the number of arrays."""
    spec, model = pieces.spec, find_model(pieces, paths)
    if model.origin is None:
        raise UsageError(
            "--format hub takes the config and the tokenizer from the model that the run began "
            "with. Use meshfit.from_hub, or set init_from to hf://org/name or to a folder with "
            "config.json. For the weights alone, use --format safetensors."
        )
    dtypes = {pieces.arrays[path].dtype for path in model.paths}
    dtypes = {dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)}
    # Rounding a merged kernel to 16 bits would lose much of what its adapter has learned.
    is_uniform = len(dtypes) == 1 and not pieces.adapters.keys() & model.paths
    dtype = pieces.dtype or (str(*dtypes) if is_uniform else "float32")
    arrays = dataclasses.replace(pieces, dtype=dtype).named(model.paths, model.names, merge=True)
    unused = _unused(spec, model, model.origin, {piece.name for piece in arrays})
    arrays += [_piece(name, array, dtype) for name, array in unused.items()]
    config = published.read_config(model.origin)
    config |= {key: dtype for key in ("dtype", "torch_dtype") if key in config} or {"dtype": dtype}
    if size := model.size:
        config = _as_trained(config, size)
        start = "" if size.has_prefix(config) else f"{size.prefix}."
        arrays = [dataclasses.replace(x, name=x.name.removeprefix(start)) for x in arrays]
    files, settings = companions(spec, model)
    _say_if_no_tokenizer(spec, model, files)
    with drafted(out, claim, step, files) as draft:
        for name, content in (settings | {hub.CONFIG: config}).items():
            draft.add_json(name, content)
        draft.add_shards(arrays)
    return len(arrays)


def _as_trained(config: Json, size: Architecture) -> Json:
    """The source's `config`, with the head and the vocabulary that the model was given."""
    config = config | ({"vocab_size": size.vocabulary} if size.added_tokens else {})
    if not size.labels:
        return config
    count = len(config.get("id2label") or range(config.get("num_labels", 2)))
    had_one = any(name.endswith(size.classifier) for name in config.get("architectures") or ())
    if not (had_one and count == size.labels):
        old = ("label2id", "num_labels", "problem_type")
        config = {key: value for key, value in config.items() if key not in old}
        config["id2label"] = {str(i): f"LABEL_{i}" for i in range(size.labels)}
    return config | {"architectures": [size.stem + size.classifier]}


def _unused(
    spec: PretrainedSpec, model: Model, origin: hub.Origin, own: set[str]
) -> dict[str, Lazy]:
    """The published weights that the model has no use for, such as a pre-training head."""
    size, is_kept = model.size, isinstance(origin, origins.Kept) and origins.UNUSED in origin.hashes
    if size and not any(promise.origin == origin for promise in spec.promised.values()):
        return {}
    try:
        if is_kept and (copy := origin.file(origins.UNUSED)):
            weights = tensor_files.read_file(epath.Path(copy))
        else:
            weights = weight_files.open_weights(origin, size) if size else origin.weights()
    except UsageError as error:
        if is_kept:
            raise
        notice(f"The export lacks any weights of {origin.name} that the run did not use. {error}")
        return {}
    if size is None:
        used = own | {one for name in model.names.values() for one in name.published}
        # Unless the two use the same names, it is not known what the model has replaced.
        return weight_files.left_over(weights, used) if used <= weights.keys() else {}
    old = (size.vocabulary - size.added_tokens,)
    return {
        name: lazy.grown(x, 0, size.added_tokens) if size.added_tokens and x.shape[:1] == old else x
        for name, x in weight_files.unused(weights, size).items()
    }


def _piece(name: str, array: Lazy, dtype: str) -> Piece:
    own = array[tuple(slice(0, 1) for _ in array.shape)].dtype
    kind = jnp.dtype(dtype) if jnp.issubdtype(own, jnp.floating) else own
    return Piece(name, array.shape, kind, functools.partial(np.asarray, array))


def _say_if_no_tokenizer(spec: PretrainedSpec, model: Model, files: dict[str, Path]) -> None:
    size, fix = model.size, "Add yours with tokenizer.save_pretrained."
    if (size and not size.vocabulary) or "preprocessor_config.json" in files or not model.origin:
        return
    if not any(origins.is_among(name, origins.TOKENIZER) for name in files):
        notice(f"The export has no tokenizer, since none was found with {model.origin.name}. {fix}")
    elif size and size.added_tokens and not spec.origins.tokenizer()[0]:
        notice(f"The export's tokenizer is the published one, without the added tokens. {fix}")
