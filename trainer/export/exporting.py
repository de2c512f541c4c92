"""`Trainer.export` and `meshfit export`: which arrays go out, and in which format."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

from meshfit.configs import values
from meshfit.configs.patterns import select
from meshfit.configs.roles import lora_scale
from meshfit.errors import UsageError
from meshfit.export import stablehlo, writing
from meshfit.export.adapter_folders import write_adapter
from meshfit.export.hub_folders import write_hub
from meshfit.export.owning import Claim
from meshfit.export.pieces import Pieces
from meshfit.model.state import State
from meshfit.pretrained.pretrained_spec import PretrainedSpec
from meshfit.step.program import Program
from meshfit.trees import Example, is_key
from meshfit.weights.tensor_files import LORA_SCALE

_FOLDERS = {"hub": write_hub, "adapter": write_adapter}


@dataclasses.dataclass(frozen=True)
class Request:
    """The options of an export, checked."""

    out: str
    format: str
    only: Sequence[str]
    dtype: str | None

    def __post_init__(self) -> None:
        out, kind = self.out, self.format
        values.read_argument("format", kind, values.one_of("safetensors", *_FOLDERS, "stablehlo"))
        floats = values.optional(values.one_of("float32", "bfloat16", "float16"))
        values.read_argument("dtype", self.dtype, floats)
        if (kind == "safetensors") != out.endswith(".safetensors"):
            raise UsageError(
                f"--out {out} does not suit --format {kind}. Only the format safetensors writes a "
                "file that ends in .safetensors; hub and adapter write a folder."
            )
        if "://" in out and (kind in _FOLDERS or not out.startswith("gs://")):
            raise UsageError(
                f"--out {out}: export writes to a disk, or a single file to gs://, where it "
                "appears whole or not at all. Export to a disk, and upload that."
            )
        if self.only and kind == "stablehlo":
            raise UsageError("--only does not apply to stablehlo, which has what outputs() uses.")


def export(
    request: Request,
    claim: Claim,
    spec: PretrainedSpec,
    program: Program,
    state: State,
    example: Callable[[], Example],
) -> str:
    """Writes the model, and says so in a sentence."""
    out = request.out
    arrays, step = program.evaluation_arrays(state), int(state.step)
    if request.format != "stablehlo":  # That keeps kernels quantised, and the others widen them.
        arrays = spec.whole_arrays(arrays)
    pieces = Pieces(spec, arrays, program.strategy.replicated, request.dtype)
    if request.format == "stablehlo":
        inputs = stablehlo.write_stablehlo(pieces, program, example(), step, out, claim)
        return f"Wrote outputs() at step {step} to {out}. It takes {inputs}."
    paths = [path for path, array in arrays.items() if not is_key(array)]
    if request.only:
        patterns = ["*", *request.only] if request.only[0].startswith("!") else request.only
        chosen = select(patterns, paths, "--only", "array")
        if not (paths := [path for path in paths if path in chosen]):
            raise UsageError(f"--only {' '.join(request.only)} leaves no array. Name more.")
    if request.format in _FOLDERS:
        count = _FOLDERS[request.format](
            pieces, paths, Path(out).expanduser().resolve(), claim, step
        )
    else:
        named = pieces.named(paths, spec.own_names, merge=False)
        on_host, count = writing.on_the_lead(named), len(named)
        notes = {"meshfit": claim.stamp}
        if scale := lora_scale(spec.config.lora):
            notes[LORA_SCALE] = repr(scale)
        writing.write_file(out, claim, lambda file: writing.save_arrays(on_host, file, **notes))
    return f"Wrote {count} arrays of step {step} to {out}."
