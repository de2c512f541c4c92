"""Finds the published model that an adapter belongs on, and checks that it still does."""

from collections.abc import Mapping, Sequence

import jax

from meshfit.checkpoints.checksums import digests
from meshfit.console import notice
from meshfit.errors import UsageError, some_of
from meshfit.model.quantization import Quantized
from meshfit.pretrained import published, weight_files
from meshfit.pretrained.architecture import Architecture, architecture_of
from meshfit.pretrained.pretrained_spec import PretrainedSpec
from meshfit.trees import Json, is_in, named
from meshfit.weights import adapters, hub, origins, placing, quantizing
from meshfit.weights.lazy import Lazy

_WAY_OUT = "Use --format hub, which has the whole model."


def base_of(
    spec: PretrainedSpec, relied_on: Mapping[str, jax.Array], model: str | None
) -> hub.Origin | None:
    """The model that the run began from, if it was a published one.

    `relied_on` are the arrays, by path, that the adapter leaves to its base. `model` is the
    path of the published model that it adapts, if it adapts one.
    """
    recorded = spec.origins.recorded
    if changed := _changed_in_training(recorded, named(relied_on)):
        raise UsageError(
            f"{some_of(changed, 3)} changed in training, but would not be in the adapter. "
            f"{_WAY_OUT}"
        )
    size, origin = (None, None) if model is None else spec.published[model]
    base = spec.origin_of_weights()
    if not base and origin and spec.promised.keys() >= relied_on.keys():
        given = _given(spec, recorded)
        is_alike = not given or _has_these(spec, origin, size, relied_on)
        if is_alike is False and adapters.is_from_peft(given):
            raise UsageError(
                "The adapter that the run began from was merged into the weights of "
                f"{origin.name}, or replaced some, so the new adapter alone would give another "
                f"model. {_WAY_OUT}"
            )
        base = origin if is_alike else None
    if not base:
        notice(
            "The adapter names no base model, as the run did not begin from a published one. Load "
            "it onto the same weights, or use --format hub."
        )
        return None
    now = base.source if isinstance(base, origins.Kept) else base
    if not (now.commit or now.file(hub.CONFIG)) and "digests" in recorded:
        notice(f"The adapter's base, {now.name}, is gone. Load it onto a copy of that model.")
    elif unlike := _differences(spec, base, now, size, relied_on):
        raise UsageError(
            f"The adapter would name {now.name} as its base, but that is not what it was trained "
            f"on: it differs in {some_of(unlike, 3)}. If it was changed, put it back. Or: "
            f"{_WAY_OUT}"
        )
    return base


def _given(spec: PretrainedSpec, recorded: Json) -> Mapping[str, object]:
    """What `make_weights` gave the run, by name."""
    return (recorded["given"] if "given" in recorded else spec.given_weights()) or {}


def _has_these(
    spec: PretrainedSpec,
    model: hub.Origin,
    size: Architecture | None,
    arrays: Mapping[str, jax.Array],
) -> bool | None:
    """Whether `model` has the weights that came by another way, as from an earlier LoRA run.

    None if it is gone, or has no weights.
    """
    try:
        now = model.source if isinstance(model, origins.Kept) else model
        return not _differences(spec, model, now, size, arrays)
    except UsageError:
        return None


def _changed_in_training(recorded: Json, arrays: Mapping[str, jax.Array]) -> list[str]:
    before = {name.partition("/")[2]: x for name, x in recorded.get("digests", {}).items()}
    now = digests({path: array for path, array in arrays.items() if path in before})
    return [path for path, digest in now.items() if digest != before[path]]


def _differences(
    spec: PretrainedSpec,
    then: hub.Origin,
    now: hub.Origin,
    size: Architecture | None,
    arrays: Mapping[str, jax.Array],
) -> Sequence[str]:
    """Where the model that is published `now` differs from the one with these `arrays`."""
    config = published.read_config(now)
    if size is None:
        is_alike = config == published.read_config(then)
    else:
        is_alike = size == architecture_of(config, now.name).with_options(
            size.labels, size.added_tokens
        )
    if not is_alike:
        return [hub.CONFIG]
    found = weight_files.open_weights(now, size) if size else now.weights()
    # Not what the adapter replaces, which may have another shape.
    models = [at for at in spec.published if any(is_in(at, path) for path in arrays)]
    table = spec.own_names | {p: x for at in models for p, x in spec.names_in(at).items()}
    others = {one for path, name in table.items() if path not in arrays for one in name.published}
    others -= {one for path in arrays if path in table for one in table[path].published}
    weights = spec.by_path({name: x for name, x in found.items() if name not in others}, models)
    return [path for path, array in arrays.items() if not _is_the_same(weights.get(path), array)]


def _is_the_same(its: Lazy | None, ours: jax.Array | Quantized) -> bool:
    """Whether a published array, read as `ours` was, has the same bits."""
    if its is None or its.shape != ours.shape:
        return False
    if isinstance(ours, Quantized):
        parts = quantizing.quantized(its, ours.encoding)
        return all(_is_the_same(parts[name], array) for name, array in named(ours).items())
    like = jax.ShapeDtypeStruct(ours.shape, ours.dtype, sharding=ours.sharding)
    found = digests({"ours": ours, "its": placing.place(its, like)})
    return found["ours"] == found["its"]
