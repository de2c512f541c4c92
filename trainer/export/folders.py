"""Writes the folders that `transformers` and `peft` load."""

import dataclasses
import math
from pathlib import Path

import jax.numpy as jnp

from meshfit.console import notice
from meshfit.errors import UsageError, some_of
from meshfit.export.bases import base_of
from meshfit.export.drafts import drafted
from meshfit.export.owning import Claim
from meshfit.export.pieces import Pieces
from meshfit.model.quantization import BLOCK
from meshfit.pretrained import published
from meshfit.pretrained.pretrained_spec import PretrainedSpec
from meshfit.trees import Json, is_in, path_of
from meshfit.weights import hub
from meshfit.weights.names import Name
from meshfit.weights.origins import COMPANIONS, GENERATION_CONFIG


@dataclasses.dataclass(frozen=True)
class _Model:
    """The part of the user's model that is the published one."""

    paths: list[str]  # Without adapters.
    names: dict[str, Name]
    origin: hub.Origin | None  # Of its config and tokenizer.
    decoder: str | None  # Its path, if it is one.


def write_hub(pieces: Pieces, paths: list[str], out: Path, claim: Claim, step: int) -> int:
    """Writes a model for `transformers`, with adapters merged. Returns the number of arrays."""
    model = _find_model(pieces, paths)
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
    config = published.read_config(model.origin)
    config |= {key: dtype for key in ("dtype", "torch_dtype") if key in config} or {"dtype": dtype}
    companions = _companions(model.origin)
    with drafted(out, claim, step, companions) as draft:
        draft.add_json(hub.CONFIG, config)
        draft.add_shards(arrays)
    return len(arrays)


def write_adapter(pieces: Pieces, paths: list[str], out: Path, claim: Claim, step: int) -> int:
    """Writes LoRA adapters for `peft`. Returns the number of arrays."""
    spec, model = pieces.spec, _find_model(pieces, paths)
    if not (kernels := [path for path in model.paths if path in pieces.adapters]):
        raise UsageError(
            "--format adapter needs a model that was trained with lora.rank, and this has no "
            "adapters. Set the lora keys as they were in training, or use --format hub."
        )
    trained = [path for path in model.paths if path in spec.trainable]
    layers = {path: _module_names(path, model.names) for path in [*kernels, *trained]}
    targets = sorted(module for path in kernels for module in layers[path])
    # peft replaces a module whole, unless it has an adapter.
    replaced = {module for path in trained for module in layers[path]} - {*targets}
    kept = [
        path
        for path in model.paths
        if path in trained
        or (path in model.names and {*_module_names(path, model.names)} & replaced)
    ]
    arrays = [piece for path in kernels for piece in pieces.factors(path, model.names[path])]
    for piece in pieces.named(kept, model.names, merge=False):
        module, _, leaf = piece.name.rpartition(".")
        inner = f"{module}.base_layer.{leaf}" if module in targets else piece.name
        arrays.append(dataclasses.replace(piece, name=inner))
    left = [path for path in model.paths if path not in kept and path in model.names]
    base = base_of(spec, {path: pieces.arrays[path] for path in left}, model.decoder)
    options = spec.config.lora
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if model.decoder is not None else None,
        "base_model_name_or_path": base and base.name,
        "revision": base and base.commit,
        "r": options.rank,
        "lora_alpha": options.alpha or options.rank,
        "target_modules": targets,
        "fan_in_fan_out": not model.names[kernels[0]].is_transposed,
        "modules_to_save": sorted(replaced) or None,
        "inference_mode": True,
    }
    if quantized := [path for path in left if path in spec.quantized]:
        config["quantization"] = _quantization(spec, quantized, model)
    if "model.embed_tokens" in replaced and not any("lm_head" in path for path in model.paths):
        config["ensure_weight_tying"] = True
        table = next(piece for piece in arrays if piece.name == "model.embed_tokens.weight")
        arrays.append(dataclasses.replace(table, name="lm_head.weight"))
    arrays = [dataclasses.replace(x, name=f"base_model.model.{x.name}") for x in arrays]
    companions = model.origin.files(COMPANIONS) if model.origin else {}
    with drafted(out, claim, step, companions) as draft:
        draft.add_json("adapter_config.json", config)
        draft.add_arrays("adapter_model.safetensors", arrays)
    return len(arrays)


def _quantization(spec: PretrainedSpec, kernels: list[str], model: _Model) -> Json:
    """How these `kernels` of an adapter's base were quantised, for its config."""
    encodings, format = [spec.quantized[path] for path in kernels], spec.config.quantize
    # The blocks of bitsandbytes run on into the next output, and ours do not.
    is_as_bitsandbytes = format == "nf4" and not any(math.prod(x.inputs) % BLOCK for x in encodings)
    # `transformers` quantises every linear layer of a decoder but the head.
    linear = (spec.kernel_inputs().keys() & model.paths) - spec.token_tables()
    if is_as_bitsandbytes and model.decoder is not None and linear == set(kernels):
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
            module for path in kernels for module in _module_names(path, model.names)
        ),
        "same_as_bitsandbytes": is_as_bitsandbytes,
    }


def _companions(origin: hub.Origin) -> dict[str, Path]:
    files = origin.files(COMPANIONS)
    if not files.keys() - {GENERATION_CONFIG}:
        notice(
            f"The export has no tokenizer, since none was found with {origin.name}. Add yours with "
            "tokenizer.save_pretrained."
        )
    return files


def _module_names(path: str, names: dict[str, Name]) -> list[str]:
    if path not in names:
        raise UsageError(
            f"--format adapter needs the published name of {path}. List it in weight_names, or "
            "leave it out with --only."
        )
    return [name.rpartition(".")[0] for name in names[path].published]


def _find_model(pieces: Pieces, paths: list[str]) -> _Model:
    spec = pieces.spec
    adapters = {path for pair in pieces.adapters.values() for path in pair}
    own = [path for path in paths if path not in adapters]
    tables = {decoder: spec.names_in(decoder) for decoder in spec.decoders}
    found = [decoder for decoder, names in tables.items() if names.keys() & own]
    if not found:
        model = _Model(own, spec.own_names, spec.origin_of_weights(), None)
    else:
        trains = [d for d in found if any(is_in(d, p) for p in spec.trainable)]
        decoder, *others = trains or found
        if others:
            raise UsageError(
                f"The model has several decoders: {some_of([decoder, *others])}. Choose one, as in "
                f"--only {decoder}."
            )
        _require_as_published(pieces, decoder, own)
        if left := [p for p in paths if p in spec.trainable and not is_in(decoder, p)]:
            notice(f"Left out, as they are not part of the decoder: {some_of(left)}.")
        model = _Model(list(tables[decoder]), tables[decoder], spec.decoders[decoder][1], decoder)
    return model


def _require_as_published(pieces: Pieces, decoder: str, paths: list[str]) -> None:
    shapes = published.decoder_shapes(*pieces.spec.decoders[decoder])
    expected = {path_of(decoder, path): shape for path, shape in shapes.items()}
    held = {path: pieces.arrays[path].shape for path in paths if is_in(decoder, path)}
    if changed := [path for path in expected | held if expected.get(path) != held.get(path)]:
        raise UsageError(
            f"The decoder differs from its config in {some_of(changed, 3)}, so transformers would "
            "not load it as it is here. Have --only name the whole decoder, and keep other layers "
            "outside it. Or use --format safetensors."
        )
