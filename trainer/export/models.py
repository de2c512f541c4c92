"""Finds the published model inside the user's, and the files that an export of it comes with."""

import dataclasses
from pathlib import Path

from meshfit.errors import UsageError, some_of
from meshfit.export.pieces import Pieces
from meshfit.model.lora import UP
from meshfit.pretrained import weight_files
from meshfit.pretrained.architecture import Architecture
from meshfit.pretrained.decoder import stop_tokens
from meshfit.pretrained.decoder_sizes import DecoderSizes
from meshfit.pretrained.fields import read_json
from meshfit.pretrained.pretrained_spec import PretrainedSpec
from meshfit.trees import Json, is_in, path_of
from meshfit.weights import hub, origins
from meshfit.weights.names import Name


@dataclasses.dataclass(frozen=True)
class Model:
    """The part of the user's model that is the published one."""

    paths: list[str]  # Without adapters.
    names: dict[str, Name]
    origin: hub.Origin | None  # Of its config and tokenizer.
    # If `from_hub` made it, its path and its architecture.
    path: str | None = None
    size: Architecture | None = None

    def is_new(self, path: str) -> bool:
        return bool(self.size and self.size.is_new(path[len(self.path or "") :].lstrip("/")))


def find_model(pieces: Pieces, paths: list[str]) -> Model:
    """The one that has the arrays at `paths`. Raises if an array that trained is not in it."""
    spec = pieces.spec
    if tied := [layer for layer in spec.tied if path_of(layer, UP) in paths]:
        raise UsageError(
            f"The kernel of {some_of(tied)} is tied to another layer, which its adapter does not "
            "change, so no published model can hold both. Use --format safetensors, or train with "
            "that layer out of lora.targets."
        )
    adapters = {path for pair in pieces.adapters.values() for path in pair}
    own = [path for path in paths if path not in adapters]
    tables = {at: spec.names_in(at) for at in spec.published}
    if not (found := [at for at, names in tables.items() if names.keys() & own]):
        return Model(own, spec.own_names, spec.origin_of_weights())
    at, *others = [x for x in found if any(is_in(x, path) for path in spec.trainable)] or found
    if others:
        raise UsageError(
            f"The model holds several published ones: {some_of([at, *others])}. Choose one, as in "
            f"--only {at}."
        )
    size, origin = spec.published[at]
    expected = {path_of(at, path): shape for path, shape in weight_files.shapes_of(size).items()}
    held = {path: pieces.arrays[path].shape for path in own if is_in(at, path)}
    if changed := [path for path in expected | held if expected.get(path) != held.get(path)]:
        raise UsageError(
            f"The model differs from its config in {some_of(changed, 3)}, so transformers would "
            "not load it as it is here. Have --only name all of it, and give from_hub labels or "
            "vocabulary rather than replace its layers. Or use --format safetensors."
        )
    if left := [path for path in paths if path in spec.trainable and not is_in(at, path)]:
        raise UsageError(
            f"{some_of(left)} trained, but {size.stem} has no place for that. For a head that is "
            f"exported too, give from_hub labels. Or use --format safetensors, or --only {at} to "
            "leave it out."
        )
    return Model(list(tables[at]), tables[at], origin, at, size)


def companions(spec: PretrainedSpec, model: Model) -> tuple[dict[str, Path], dict[str, Json]]:
    """The files to copy and the settings to write, by name: the source's, but for what the run
    has changed."""
    if model.origin is None:
        return {}, {}
    files, settings = model.origin.files(origins.COMPANIONS), {}
    tokenizer, ends = spec.origins.tokenizer()
    outdated = origins.TOKENIZER_SETTINGS if tokenizer else ()
    outdated += origins.SENTENCE_STEPS if model.size and model.size.labels else ()
    files = {name: x for name, x in files.items() if not origins.is_among(name, outdated)}
    files |= tokenizer.files(["*"]) if tokenizer else {}
    if isinstance(size := model.size, DecoderSizes) and not size.labels:
        stops = stop_tokens(size, model.origin, ends)
        if stops != stop_tokens(size, model.origin, ()):
            given = files.pop(origins.GENERATION_CONFIG, None)
            config = read_json(given) if given else {}
            # With that mark, `transformers` may make the settings anew from the model's config.
            config.pop("_from_model_config", None)
            settings[origins.GENERATION_CONFIG] = config | {"eos_token_id": stops}
    return files, settings
