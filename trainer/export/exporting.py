"""`meshfit export`: which arrays go out, and in which format."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from meshfit.configs.patterns import select
from meshfit.errors import UsageError
from meshfit.export import folders, stablehlo, writing
from meshfit.export.pieces import Pieces
from meshfit.model.state import State
from meshfit.pretrained.adapting import scale_of
from meshfit.pretrained.pretrained_spec import PretrainedSpec
from meshfit.step.program import Program
from meshfit.trees import Example, Json, is_key

_FOLDERS = {"hub": folders.write_hub, "adapter": folders.write_adapter}


@dataclasses.dataclass(frozen=True)
class Request:
    """The options of `meshfit export`."""

    out: str
    format: str = "safetensors"
    only: Sequence[str] = ()
    dtype: str | None = None


def export(
    request: Request,
    spec: PretrainedSpec,
    program: Program,
    state: State,
    trained_with: Mapping[str, Any] | None,
    example: Callable[[], Example],
) -> str:
    """Writes the model, and says so in a sentence. `trained_with` is the checkpoint's config."""
    _require_the_same_scale(spec.config.lora, (trained_with or {}).get("lora"))
    arrays, step = program.evaluation_arrays(state), int(state.step)
    pieces = Pieces(spec, arrays, program.strategy.replicated, request.dtype)
    if request.format == "stablehlo":
        inputs = stablehlo.write_stablehlo(pieces, program, example(), step, request.out)
        return f"Wrote outputs() at step {step} to {request.out}. It takes {inputs}."
    paths = [path for path, array in arrays.items() if not is_key(array)]
    if request.only:
        patterns = ["*", *request.only] if request.only[0].startswith("!") else request.only
        chosen = select(patterns, paths, "--only", "array")
        if not (paths := [path for path in paths if path in chosen]):
            raise UsageError(f"--only {' '.join(request.only)} leaves no array. Name more.")
    if request.format in _FOLDERS:
        out = Path(request.out).expanduser().resolve()
        count = _FOLDERS[request.format](pieces, paths, out, {"step": step})
    else:
        named = pieces.named(paths, spec.own_names, merge=False)
        on_host, count = writing.on_the_lead(named), len(named)
        writing.write_file(request.out, lambda file: writing.save_arrays(on_host, file))
    return f"Wrote {count} arrays of step {step} to {request.out}."


def _require_the_same_scale(now: ConfigDict, then: Json | None) -> None:
    """Raises if `lora.alpha` has changed since training, which no array's shape would show."""
    if now.rank and then and then.get("rank") and scale_of(now) != scale_of(then):
        raise UsageError(
            f"The adapters were trained with lora.alpha={then['alpha']}, but the config has "
            f"{now.alpha}. Set it as it was, or give the run's own config.json."
        )
