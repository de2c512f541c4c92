"""Writers for logged values: `metrics.jsonl`, TensorBoard and Weights & Biases."""

import itertools
import json
import math
import socket
import time
import uuid
import warnings
from collections.abc import Collection, Mapping
from typing import Any, Protocol

import numpy as np
from etils import epath

from meshfit.checkpoints.lines import add_lines, encode, parse_lines
from meshfit.checkpoints.workdir import Workdir
from meshfit.configs import credentials
from meshfit.data.tfrecord import checksum
from meshfit.errors import UsageError
from meshfit.step.array_norms import is_norm
from meshfit.store import store_of
from meshfit.trees import Json

# The split of the lines that tell of the steps which `skip_spikes` has left out.
SPIKES = "skipped_spikes"


def is_step_number(name: str) -> bool:
    """Whether a logged value names a step, and so would make no curve."""
    return name.endswith(("grad_norm_max_step", "overflow_step"))


def _tag(split: str, name: str) -> str:
    """A chart's name. Charts are grouped by its first part, and norms would bury the loss."""
    return name if split == "train" and is_norm(name) else f"{split}/{name}"


class Writer(Protocol):
    """A destination for logs. Return yours from `Trainer.make_writers`, on the lead host."""

    def write(self, step: int, split: str, values: Mapping[str, Any]) -> None:
        """Logs `values` for `split` at `step`. Each is a number, a (nested) list of numbers,
        text, or an image: a uint8 NumPy array with the axes (height, width, 3)."""

    def close(self) -> None:
        """Called when `fit` ends, however it ends."""


def plain(value: object, what: str) -> Any:
    """A copy of `value` in JSON's types, with NumPy and JAX numbers as Python's."""
    try:
        return json.loads(json.dumps(value, default=lambda array: array.tolist()))
    except (AttributeError, TypeError, ValueError, RecursionError):
        raise UsageError(f"{what} must be numbers and text, in lists and dicts.") from None


def loggable(name: str, value: object) -> Any:
    """Converts `value` to one of the kinds that `Writer.write` takes."""
    if isinstance(value, str | int | float | list):
        return plain(value, f"The logged value {name!r}")
    array = np.asarray(value)
    if array.dtype.kind not in "biufV" or array.shape[2:] not in ((), (1,), (3,)):
        raise UsageError(
            f"Cannot log {name!r}, which is {array.dtype} {array.shape}. Log a number, text, or an "
            "image of shape (height, width) or (height, width, 3)."
        )
    if array.ndim < 2:
        return array.tolist()
    if array.dtype != np.uint8:
        scale = 1 if array.dtype.kind in "iu" else 255
        array = np.clip(np.nan_to_num(array.astype(np.float32)) * scale, 0, 255).round()
    return np.broadcast_to(np.atleast_3d(array), (*array.shape[:2], 3)).astype(np.uint8)


class JsonLines:
    """`metrics.jsonl`. Lines that a resumed run will write again are moved out of it first."""

    def __init__(self, path: epath.Path, step: int, redone: Collection[str] = ()) -> None:
        """Moves out the lines after `step`, and those at `step` of the splits in `redone`."""
        records, foreign = parse_lines(path)
        store = store_of(path)
        if foreign:
            copies = (path.with_name(f"metrics-edited-{n}.jsonl") for n in itertools.count(1))
            copy = next(copy for copy in copies if not copy.exists())
            store.write_whole(copy, path.read_bytes())
            warnings.warn(
                f"{path} has lines that are not JSON objects with a step, such as "
                f"{foreign[0][:60]!r}. It goes on without them; the file as it was is {copy.name}.",
                stacklevel=1,
            )

        def is_kept(line: Json) -> bool:
            is_redone = line["step"] == step and line.get("split") in redone
            return bool(step) and line["step"] <= step and not is_redone

        if dropped := [line for line in records if not is_kept(line)]:
            add_lines(aside := path.with_name("metrics-dropped.jsonl"), dropped)
            if not step and (last := max(line["step"] for line in dropped)):
                warnings.warn(
                    f"{path.parent} has a log up to step {last} but no checkpoint, so training "
                    f"starts again. The old lines are now in {aside.name}.",
                    stacklevel=1,
                )
        if path.exists():
            store.write_whole(path, b"".join(encode(line) for line in records if is_kept(line)))
        self._log = store.open_log(path, is_text=True)

    def write(self, step: int, split: str, values: Mapping[str, Any]) -> None:
        if line := _line(step, split, values):
            self._log.write(encode(line))

    def flush(self) -> None:
        self._log.flush()

    def close(self) -> None:
        self._log.close()


class Lines:
    """Appends log lines to a list, for a run that has no workdir."""

    def __init__(self, lines: list[Json]) -> None:
        self._lines = lines

    def write(self, step: int, split: str, values: Mapping[str, Any]) -> None:
        if line := _line(step, split, values):
            self._lines.append(line)

    def close(self) -> None:
        pass


def _line(step: int, split: str, values: Mapping[str, Any]) -> Json | None:
    plain = {k: strict(v) for k, v in values.items() if not isinstance(v, np.ndarray)}
    return {"step": step, "split": split, **plain} if plain else None


def strict(value: object) -> object:
    """Replaces NaN and infinity, which JSON lacks, with None."""
    if isinstance(value, list):
        return [strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class TensorBoard:
    def __init__(self, folder: epath.Path, step: int) -> None:
        store_of(folder).make_folder(folder)
        self._folder, self._first_step = folder, step + 1
        # Opened by the first write, so that importing tensorboardX does not delay the first step.
        self._file: Any = None

    def _open(self) -> None:
        from tensorboardX.proto.event_pb2 import SessionLog

        # TensorBoard reads files in the order of their names, and two runs can share a second.
        now = time.time_ns()
        name = f"events.out.tfevents.{now // 10**9}.{socket.gethostname()}.{now}"
        self._file = store_of(self._folder).open_log(self._folder / name, is_text=False)
        self._add(0, file_version="brain.Event:2")
        # This makes it hide what a killed run logged beyond its checkpoint.
        self._add(self._first_step, session_log=SessionLog(status=SessionLog.START))

    def write(self, step: int, split: str, values: Mapping[str, Any]) -> None:
        from tensorboardX import summary

        if self._file is None:
            self._open()
        scalars = []
        for name, value in values.items():
            tag = _tag(split, name)
            if isinstance(value, np.ndarray):
                self._add(step, summary=summary.image(tag, value, dataformats="HWC"))
            elif isinstance(value, str | list):
                # Indented, so that TensorBoard shows it as it is and not as Markdown.
                lines = value.splitlines() if isinstance(value, str) else map(str, value)
                self._add(step, summary=summary.text(tag, "\n".join(f"    {x}" for x in lines)))
            elif not is_step_number(name):
                scalars.append({"tag": tag, "simple_value": float(value)})
        if scalars:
            self._add(step, summary={"value": scalars})

    def _add(self, step: int, **content: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        # tensorboardX's own writer would upload the whole file to a bucket each time.
        event = Event(wall_time=time.time(), step=step, **content).SerializeToString()
        size = len(event).to_bytes(8, "little")
        self._file.write(size + checksum(size) + event + checksum(event))

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


class WeightsAndBiases:
    """Project, entity and mode come from the usual WANDB_* variables."""

    def __init__(self, workdir: Workdir | None, config: Mapping[str, Any]) -> None:
        try:
            import wandb
        except ImportError:
            raise UsageError(
                "writers has 'wandb', which is not installed. Install meshfit's wandb extra."
            ) from None
        self._wandb = wandb
        first = workdir and workdir.identity()  # So that a resume continues the same W&B run.
        # W&B's metadata has the command line and the code, either of which may hold them.
        has_credentials = credentials.HIDDEN in str(list(config.values()))
        options: dict[str, Any] = {"console": "off"}
        if has_credentials:
            options |= {"x_disable_meta": True, "save_code": False}
        self._run = wandb.init(
            id=(uuid.uuid5(uuid.NAMESPACE_URL, first) if first else uuid.uuid4()).hex[:16],
            resume="allow",
            reinit="create_new",
            name=workdir.path.name if workdir else None,
            dir=workdir.store.local_path(workdir.path) if workdir else None,
            config=dict(config),
            settings=wandb.Settings(**options),
        )
        # Our own axis, since W&B's may not go back after a resume.
        self._run.define_metric("*", step_metric="step")

    def write(self, step: int, split: str, values: Mapping[str, Any]) -> None:
        row = {
            _tag(split, name): self._wandb.Image(value) if isinstance(value, np.ndarray) else value
            for name, value in values.items()
        }
        self._run.log({"step": step, **row})

    def close(self) -> None:
        self._run.finish()
