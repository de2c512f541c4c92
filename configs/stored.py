"""Converts a config to JSON, and back.

Values are plain JSON. Types that JSON cannot show (that a string names a function, say) are listed
under the key `__meshfit__`, so that any tool can read the file and it still reloads.
"""

import collections
import functools
import inspect
import json
import os
import re
import sys
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from meshfit.configs import credentials, limits
from meshfit.configs.class_names import name_of, resolve
from meshfit.configs.defaults import flatten
from meshfit.configs.keys import KEYS, OPEN_SECTIONS
from meshfit.configs.validation import complete
from meshfit.errors import UsageError

_NOTES = "__meshfit__"
_OPEN = tuple(f"{section}." for section in OPEN_SECTIONS)


def to_json(config: ConfigDict) -> dict[str, Any]:
    types: dict[str, str] = {}
    saved = _encode(config, "", types)
    built_in = {key for key in types if key in KEYS or key.rpartition(".")[0] in KEYS}
    saved[_NOTES] = {"types": {key: kind for key, kind in types.items() if key not in built_in}}
    saved[_NOTES]["workdir"] = saved["workdir"]  # To tell later whether it was edited by hand.
    if file := getattr(inspect.getmodule(config.trainer), "__file__", None):
        saved[_NOTES]["trainer_folder"] = str(Path(file).resolve().parent)
    return saved


def dump(saved: Mapping[str, Any]) -> bytes:
    fix = "Keep data in files, and only their paths in the config."
    return limits.dump_json(saved, limits.CONFIG_BYTES, "The config, as JSON,", fix, indent=2)


def _encode(value: object, key: str, types: dict[str, str], depth: int = 0) -> Any:
    if depth > limits.MAX_DEPTH:
        raise limits.too_deep(f"The config's {key:.60}")

    def inner(name: Any) -> str:
        return f"{key}.{name}".lstrip(".")

    if isinstance(value, ConfigDict | Mapping):
        for name in value:
            if isinstance(name, int):
                types[inner(name) + "#key"] = "int"
        return {
            str(name): _encode(item, inner(name), types, depth + 1) for name, item in value.items()
        }
    if isinstance(value, credentials.LeftOut):
        types[key] = "secret"
        return value.shown
    if (shown := _shown(key, value)) is not value:
        types[key] = "secret"
        return shown
    if isinstance(value, tuple | list):
        if isinstance(value, list):
            types[key] = "list"
        return [_encode(item, inner(i), types, depth + 1) for i, item in enumerate(value)]
    if name := name_of(value):
        types[key] = "name"
        return name
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, os.PathLike | np.dtype):
        types[key] = "dtype" if isinstance(value, np.dtype) else "path"
        return credentials.hide_in(str(value))
    if isinstance(value, np.ndarray) and value.size <= 1024 and value.dtype.kind in "biuf":
        types[key] = f"array:{value.dtype}"
        return value.tolist()
    types[key] = "opaque"
    # Addresses and set order differ between processes, which would look like a changed config.
    shown = sorted(map(repr, value)) if isinstance(value, set | frozenset) else value
    return str(credentials.hide(key, re.sub(r" at 0x[0-9a-f]+", "", repr(shown))[:10_000]))[:200]


def _shown(key: str, value: object) -> object:
    """Only the user's own keys can hold a credential."""
    return credentials.hide(key, value) if key.startswith(_OPEN) else value


def from_json(saved: Mapping[str, Any]) -> ConfigDict:
    types = saved.get(_NOTES, {}).get("types", {})

    def decode(key: str) -> Any:
        try:
            return _decode(saved[key], key, types)
        except UsageError:
            raise
        except (TypeError, ValueError, OverflowError) as error:
            raise UsageError(
                f"The saved config's {key!r} is not of the type that {_NOTES} notes for it "
                f"({error!s:.200}). Undo the edit, or remove that note."
            ) from None

    decoded = {key: decode(key) for key in saved if key != _NOTES}
    try:
        return complete(decoded)
    except UsageError:
        raise
    except (KeyError, ValueError) as error:  # Such as a dot in a key of the user's own.
        raise UsageError(f"The saved config has a bad key: {error!s:.300} Rename it.") from None


def has_edited_workdir(saved: Mapping[str, Any]) -> bool:
    """Whether the user has edited `workdir` since meshfit saved the config."""
    return saved.get(_NOTES, {}).get("workdir", saved.get("workdir")) != saved.get("workdir")


def _decode(value: Any, key: str, types: Mapping[str, str]) -> Any:
    kind = types.get(key, "")
    if kind == "secret" and credentials.HIDDEN in str(value):  # Else the user has filled it in.
        return credentials.LeftOut(key, value)
    if kind.startswith("array:"):
        return np.asarray(value, kind.removeprefix("array:"))
    if isinstance(value, dict):
        return {
            int(k) if f"{key}.{k}#key" in types else k: _decode(v, f"{key}.{k}", types)
            for k, v in value.items()
        }
    if isinstance(value, list):
        items = [_decode(item, f"{key}.{i}", types) for i, item in enumerate(value)]
        return items if kind == "list" else tuple(items)
    if kind in ("path", "dtype"):
        return Path(value) if kind == "path" else np.dtype(value)
    if kind == "name" and "<" not in value:
        return resolve(value, key)
    if kind in ("name", "opaque"):
        warnings.warn(
            f"{key} was saved as the text {value!r} and cannot be rebuilt from it. If it is "
            "needed, make the trainer from the config file instead.",
            stacklevel=2,
        )
    return value


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Maps each dotted key on which two saved configs differ to its (old, new) values."""
    # A run that was stored before a key existed had, in effect, its default.
    defaults = {name: key.default for name, key in KEYS.items()}
    a, b = defaults | flat_values(old), defaults | flat_values(new)
    text = functools.partial(json.dumps, sort_keys=True)
    return {k: (a.get(k), b.get(k)) for k in sorted(a | b) if text(a.get(k)) != text(b.get(k))}


def describe(changes: Mapping[str, tuple[Any, Any]]) -> list[str]:
    return [f"{key}: {a!r} -> {b!r}" for key, (a, b) in changes.items()]


def describe_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return describe(differences(old, new))


def without_credentials(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A saved config as it is written today. Format 1 kept them."""
    types: dict[str, str] = {}
    values = _encode({key: x for key, x in saved.items() if key != _NOTES}, "", types)
    notes, secrets = saved.get(_NOTES, {}), {k: x for k, x in types.items() if x == "secret"}
    return values | {_NOTES: notes | {"types": notes.get("types", {}) | secrets}}


def flat_values(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A saved config's values by dotted key, to show or to compare."""
    return dict(flatten({k: x for k, x in without_credentials(saved).items() if k != _NOTES}))


def take_keys(config: ConfigDict, saved: Mapping[str, Any], keys: Iterable[str]) -> None:
    """Gives some dotted keys of `config` the values that they have in a saved one."""
    types, values = saved.get(_NOTES, {}).get("types", {}), flat_values(saved)
    for key in keys:
        kinds = {kind for name, kind in types.items() if f"{name}.".startswith(f"{key}.")}
        value = values.get(key, KEYS[key].default if key in KEYS else None)
        if "opaque" in kinds or ("name" in kinds and "<" in str(value)):
            raise UsageError(
                f"The checkpoint was trained with another {key}, {value!s:.200}, which cannot be "
                "rebuilt from that text. Set it as it was, in the config file."
            )
        *path, last = key.split(".")
        section = config
        for name in path:
            if not isinstance(section.get(name), ConfigDict):
                with section.ignore_type():
                    section[name] = {}
            section = section[name]
        with section.ignore_type():
            section[last] = _decode(value, key, types)


def read_config(file: Path | epath.Path) -> dict[str, Any]:
    saved = parse_json(limits.read_bytes(file, limits.CONFIG_BYTES, "Is it a config?"), file)
    notes = saved.get(_NOTES, {})
    types = notes.get("types", {}) if isinstance(notes, dict) else None
    if not isinstance(types, dict) or not all(
        isinstance(x, str) for x in (*types.values(), notes.get("trainer_folder", ""))
    ):
        raise UsageError(f"{file}: {_NOTES} is not as meshfit wrote it. Undo the edit.")
    return saved


def parse_json(content: bytes, where: object) -> dict[str, Any]:
    """Parses the JSON object in a user's file. Errors name the file as `where`."""

    def no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            ((key, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
            raise UsageError(f"{where} sets {key!r:.200} twice. Keep one.")
        return found

    def number(text: str) -> int:
        if len(text) > 400:
            raise UsageError(f"{where} has a number of {len(text)} digits. The limit is 400.")
        return int(text)

    try:
        saved = limits.load_json(content, where, object_pairs_hook=no_repeats, parse_int=number)
    except UnicodeDecodeError:
        raise UsageError(f"{where} is not in a Unicode encoding. Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{where}, line {error.lineno}: not valid JSON ({error.msg}). JSON allows no "
            "comments, trailing commas or single quotes."
        ) from None
    if not isinstance(saved, dict):
        raise UsageError(f"{where} must hold one JSON object, not a {type(saved).__name__}.")
    return saved


def expose_trainer(saved: Mapping[str, Any]) -> None:
    """Appends the saved trainer's folder to `sys.path`, so that its module can be imported."""
    folder = saved.get(_NOTES, {}).get("trainer_folder")
    if folder and folder not in sys.path:
        sys.path.append(folder)
