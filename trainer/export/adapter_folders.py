"""Writes the folder that `peft` loads."""

import dataclasses
import math
from pathlib import Path

from meshfit.console import notice
from meshfit.errors import UsageError
from meshfit.export.bases import base_of
from meshfit.export.drafts import drafted
from meshfit.export.models import Model, companions, find_model
from meshfit.export.owning import Claim
from meshfit.export.pieces import Pieces
from meshfit.model.quantization import BLOCK
from meshfit.pretrained.decoder_sizes import EMBEDDING, HEAD, DecoderSizes
from meshfit.pretrained.pretrained_spec import PretrainedSpec
from meshfit.trees import Json
from meshfit.weights.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PREFIX
from meshfit.weights.names import Name


def write_adapter(pieces: Pieces, paths: list[str], out: Path, claim: Claim, step: int) -> int:
    """Writes LoRA adapters for `peft`. Returns the number of arrays."""
    spec, model = pieces.spec, _as_loaded(find_model(pieces, paths))
    if not (kernels := [path for path in model.paths if path in pieces.adapters]):
        raise UsageError(
            "--format adapter needs a model that was trained with lora.rank, and this has no "
            "adapters. Set the lora keys as they were in training, or use --format hub."
        )
    whole = [path for path in model.paths if path in spec.trainable or model.is_new(path)]
    targets = sorted(module for path in kernels for module in _module_names(path, model))
    # peft replaces a module whole, unless it has an adapter.
    replaced = {module for path in whole for module in _module_names(path, model)} - {*targets}
    replaced = {"classifier" if x.startswith("classifier.") else x for x in replaced}
    inside = tuple(f"{module}." for module in replaced)
    kept = [
        path
        for path in model.paths
        if path in whole
        or (path in model.names and model.names[path].published[0].startswith(inside))
    ]
    arrays = [piece for path in kernels for piece in pieces.factors(path, model.names[path])]
    for piece in pieces.named(kept, model.names, merge=False):
        module, _, leaf = piece.name.rpartition(".")
        inner = f"{module}.base_layer.{leaf}" if module in targets else piece.name
        arrays.append(dataclasses.replace(piece, name=inner))
    left = [
        path for path in model.paths if path not in kept and (model.size or path in model.names)
    ]
    base = base_of(spec, {path: pieces.arrays[path] for path in left}, model.path)
    options, size = spec.config.lora, model.size
    config = {
        "peft_type": "LORA",
        "task_type": size and size.peft_task(),
        "base_model_name_or_path": base and base.name,
        "revision": base and base.commit,
        "r": options.rank,
        "lora_alpha": options.alpha or options.rank,
        "lora_dropout": options.dropout,
        "target_modules": targets,
        "fan_in_fan_out": not model.names[kernels[0]].is_transposed,
        "modules_to_save": sorted(replaced) or None,
        "inference_mode": True,
    }
    if size and not size.peft_task():
        kind = size.stem + (size.classifier if size.labels else "Model")
        config["auto_mapping"] = {"base_model_class": kind, "parent_library": "transformers"}
    if quantized := [path for path in left if path in spec.quantized]:
        config["quantization"] = _quantization(spec, quantized, model)
    table = next((piece for piece in arrays if piece.name == EMBEDDING), None)
    if table and isinstance(size, DecoderSizes) and size.is_tied and not size.labels:
        config["ensure_weight_tying"] = True
        arrays.append(dataclasses.replace(table, name=HEAD))
    files, settings = companions(spec, model)
    with drafted(out, claim, step, files) as draft:
        for name, content in (settings | {ADAPTER_CONFIG: config}).items():
            draft.add_json(name, content)
        draft.add_arrays(
            ADAPTER_WEIGHTS, [dataclasses.replace(x, name=PREFIX + x.name) for x in arrays]
        )
    return len(arrays)


def _as_loaded(model: Model) -> Model:
    """`model`, with the names that its weights have in the class that `peft` loads, if any."""
    if (size := model.size) is None:
        return model
    start = "" if size.labels or size.has_prefix({}) else f"{size.prefix}."
    names: dict[str, Name] = {}
    for path, name in model.names.items():
        if loaded := [x.removeprefix(start) for x in map(size.loaded_name, name.published) if x]:
            names[path] = dataclasses.replace(name, published=tuple(loaded))
    return dataclasses.replace(model, names=names)


def _quantization(spec: PretrainedSpec, kernels: list[str], model: Model) -> Json:
    """How these `kernels` of an adapter's base were quantised, for its config."""
    encodings, format = [spec.quantized[path] for path in kernels], spec.config.quantize
    # The blocks of bitsandbytes run on into the next output, and ours do not.
    is_as_bitsandbytes = format == "nf4" and not any(math.prod(x.inputs) % BLOCK for x in encodings)
    # `transformers` quantises every linear layer of a decoder but the head.
    linear = (spec.kernel_inputs().keys() & model.paths) - spec.token_tables()
    if is_as_bitsandbytes and isinstance(model.size, DecoderSizes) and linear == set(kernels):
        how = 'loaded with load_in_4bit and bnb_4bit_quant_type="nf4"'
    else:
        how = 'quantised as "quantization" in its adapter_config.json says'
    notice(
        f"The adapter was trained on {format} kernels, so it gives this model on a base that is "
        f"{how}. --format hub needs no base."
    )
    return {
        "format": format,
        "block_size": BLOCK,
        "dtype": str(encodings[0].dtype),
        "modules": sorted(
            module
            for path in kernels
            if path in model.names
            for module in _module_names(path, model)
        ),
        "same_as_bitsandbytes": is_as_bitsandbytes,
    }


def _module_names(path: str, model: Model) -> list[str]:
    if path not in model.names:
        fix = "List it in weight_names, or leave it out with --only."
        if model.size:
            fix = "peft has no place for it. Use --format hub."
        raise UsageError(f"--format adapter needs the published name of {path}. {fix}")
    return [name.rpartition(".")[0] for name in model.names[path].published]
