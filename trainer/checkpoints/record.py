"""The stored format: which arrays a checkpoint holds, and the JSON record that describes them."""

import dataclasses
import json
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from etils import epath
from flax import traverse_util

from meshfit import trees
from meshfit.configs import limits, stored
from meshfit.errors import RunError, UsageError, is_outage
from meshfit.model.state import State
from meshfit.store import store_of
from meshfit.trees import Json, PyTree, Shaped

FORMAT_VERSION = 2
# The two Orbax items of a step.
STATE, RECORD = "state", "meshfit"
# Keys in `Record.hooks`: the best step, the steps that are never pruned, and the data's state.
BEST_KEY, KEPT_KEY, DATA_KEY = "Saving", "Kept", "Data"
# How TensorStore and XLA name the failures that say nothing about a file's content.
_NOT_DAMAGE = (
    *("PERMISSION_DENIED", "Permission denied", "UNAUTHENTICATED", "RESOURCE_EXHAUSTED"),
    *("UNAVAILABLE", "DEADLINE_EXCEEDED", "Too many open files", "Input/output error", "Gloo"),
)


class DamageError(Exception):
    """A checkpoint's files are not what was written."""


def is_damage(error: BaseException | None) -> bool:
    """Whether a failed read may be due to what is in the files, and not to the way to them."""
    while error:
        if isinstance(error, MemoryError | jax.errors.JaxRuntimeError | ImportError):
            return False
        if isinstance(error, OSError) and error.errno and not isinstance(error, FileNotFoundError):
            return False
        if is_outage(error) or any(sign in str(error) for sign in _NOT_DAMAGE):
            return False
        error = error.__cause__
    return True


@dataclasses.dataclass(frozen=True)
class Record:
    """Everything in a checkpoint but the arrays' values."""

    step: int
    position: int  # Examples consumed.
    config: Json
    hooks: Json  # Each hook's state, by its key.
    # The shape, dtype and checksum of each array, by path.
    arrays: dict[str, Json] = dataclasses.field(default_factory=dict)
    # The digest of each array that is not in the step's own folder. See `frozen.py`.
    frozen: dict[str, str] = dataclasses.field(default_factory=dict)
    # What the run began from. See `weights/origins.py`.
    origins: Json = dataclasses.field(default_factory=dict)
    format_version: int = FORMAT_VERSION

    def to_json(self) -> Json:
        # A deep copy too, which Orbax does not make before it writes in the background.
        what, fix = f"The record of step {self.step}", "Keep less in callbacks' states."
        content = json.loads(limits.dump_json(vars(self), limits.RECORD_BYTES - 32, what, fix))
        return {**content, "crc32": _crc(content)}


def _crc(content: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def read_record(folder: epath.Path) -> Record:
    file = folder / RECORD / "metadata"
    try:
        text = limits.read_bytes(file, limits.RECORD_BYTES, "Move that step out of the run.")
    except (FileNotFoundError, NotADirectoryError):
        raise DamageError("its record is missing") from None
    try:
        content = limits.load_json(text, file)
        version, crc = content["format_version"], content.pop("crc32", None)
        is_newer = version > FORMAT_VERSION
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError):
        raise DamageError("its record cannot be read") from None
    if is_newer:
        raise UsageError(
            f"{folder} has format version {version}, but this meshfit reads up to "
            f"{FORMAT_VERSION}. Upgrade meshfit."
        )
    if crc != _crc(content):
        raise DamageError("its record fails its checksum")
    return Record(**content)


def stored_arrays(state: State) -> dict[str, Any]:
    """A state's arrays, real or abstract, by path and as stored: random keys as raw data."""
    arrays = trees.named(dataclasses.replace(state, halted=None))  # type: ignore[arg-type]
    return {name: _key_data(x) if trees.is_key(x) else x for name, x in arrays.items()}


def refuse_colliding_names(state: State) -> None:
    """Raises if two arrays would share a name in Orbax, which joins an array's keys with dots."""
    owners: dict[str, tuple[object, ...]] = {}
    for path, _ in jax.tree.flatten_with_path(state)[0]:
        keys = trees.keys_of(path)
        if (other := owners.setdefault(trees.name_of(path).replace("/", "."), keys)) != keys:
            raise UsageError(
                f"The arrays at {other} and {keys} would have the same name in a checkpoint. "
                "Rename one, with no dot or slash in its keys."
            )


def read_slice(folder: epath.Path, name: str, index: Any = ...) -> np.ndarray:
    """Reads part of a stored array to the host, from Orbax's undocumented layout."""
    import tensorstore

    base = store_of(folder).kvstore(folder / STATE)
    kvstore = {"driver": "ocdbt", "base": base, "path": name.replace("/", ".")}
    try:
        # A step never changes, so there is no need to ask the store twice.
        spec = {"driver": "zarr", "kvstore": kvstore}
        return tensorstore.open(spec, recheck_cached=False).result()[index].read().result()
    except ValueError as error:
        if not is_damage(error):
            raise RunError(f"{folder} could not be read: {error!s:.300}") from error
        raise DamageError(f"{name} is missing from it, or cannot be read") from error


def _key_data(key: jax.Array | jax.ShapeDtypeStruct) -> Shaped:
    if isinstance(key, jax.Array):
        return jax.random.key_data(key)
    raw = jax.eval_shape(jax.random.key_data, key)
    return jax.ShapeDtypeStruct(raw.shape, raw.dtype, sharding=key.sharding)


def nested(arrays: Mapping[str, Shaped]) -> PyTree:
    """Nests arrays in plain dicts, so that no class of ours or Optax's is part of the format.
    Arrays with no elements are left out, since Orbax refuses them."""
    return traverse_util.unflatten_dict({n: x for n, x in arrays.items() if x.size}, sep="/")


def to_state(arrays: Mapping[str, jax.Array], layout: State) -> State:
    """The inverse of `stored_arrays`. `layout` is the state as shapes with shardings."""

    def leaf(name: str, like: jax.ShapeDtypeStruct) -> jax.Array:
        if name not in arrays:
            zeros = np.zeros(like.shape, like.dtype)
            return trees.from_host(like.shape, like.sharding, lambda at: zeros[at])
        if trees.is_key(like):
            return jax.random.wrap_key_data(arrays[name], dtype=like.dtype)
        return arrays[name]

    return trees.map_named(leaf, layout)


def describe(array: Shaped) -> Json:
    return {"shape": list(array.shape), "dtype": str(array.dtype)}


def refuse_other_shapes(
    record: Record, wanted: Mapping[str, Shaped], config: Mapping[str, Any], folder: epath.Path
) -> None:
    def text(about: Mapping[str, Any] | None) -> str:
        return f"{about['dtype']}{about['shape']}" if about else "absent"

    now = {name: describe(array) for name, array in wanted.items()}
    pairs = {n: (text(record.arrays.get(n)), text(now.get(n))) for n in now | record.arrays}
    differing = [name for name, (old, new) in pairs.items() if old != new]
    if not differing:
        return
    # The optimizer's arrays follow the model's, and would only repeat them.
    of_model = [name for name in differing if name.startswith(("params/", "variables/"))]
    shown = of_model or differing
    what = "model" if of_model else "optimizer, freeze or ema_decay"
    lines = [f"{folder} does not fit this {what}:"]
    lines += [f"  {name}: saved {pairs[name][0]}, now {pairs[name][1]}" for name in shown[:12]]
    if len(shown) > 12:
        lines.append(f"  and {len(shown) - 12} more")
    if changes := stored.describe_changes(record.config, config):
        lines.append(f"Changed in the config: {'; '.join(changes)}")
    both = now.keys() & record.arrays.keys() & set(of_model)
    reshaped = any(now[name]["shape"] != record.arrays[name]["shape"] for name in both)
    keep = "" if reshaped else ", with init_from set to this one to keep the weights"
    lines.append(f"Undo the change, or use a new workdir{keep}. Nothing was moved or deleted.")
    raise UsageError("\n".join(lines))
