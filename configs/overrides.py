"""Applies `--config.key=value` overrides, reading values the way people type them."""

import ast
import itertools
import re
from typing import Any

from ml_collections import ConfigDict

from meshfit.configs import limits
from meshfit.configs.credentials import LeftOut
from meshfit.configs.defaults import UnknownKeyError, flatten
from meshfit.configs.keys import KEYS, OPEN_SECTIONS, SECTIONS
from meshfit.configs.validation import read_key
from meshfit.errors import UsageError, suggest

_WORDS = {"true": True, "false": False, "none": None, "null": None}
# A comma is part of these values, and "2024" is a name, not a number.
_TEXT_KEYS = ("workdir", "init_from", "resume_from", "checkpoint.best")
_COMMA_FIX = "write thousands as 10_000 and fractions as 0.5."


def parse_value(text: str) -> Any:
    """Parses a Python literal or a comma-separated tuple. Any other text is returned as it is."""
    bare = text.strip()
    what = f"The value {bare[:20]!r}..."
    limits.require_size(len(bare), limits.OVERRIDE_BYTES, what, "Set it in the config file.")
    depths = itertools.accumulate((c in "([{") - (c in ")]}") for c in bare)
    if max(depths, default=0) > limits.MAX_DEPTH:
        raise limits.too_deep(what)
    if bare.lower() in _WORDS:
        return _WORDS[bare.lower()]
    try:
        return ast.literal_eval(bare)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError, OverflowError):
        pass
    if re.fullmatch(r"\d{1,400}", bare):
        return int(bare)
    if "," in bare or bare[:1] + bare[-1:] in ("()", "[]"):
        items = [item.strip() for item in bare.strip("()[]").split(",")]
        return tuple(parse_value(item) for item in items if item)
    return text


def apply_override(config: ConfigDict, name: str, text: str) -> None:
    """Sets one key of a complete config from command-line text."""
    value = parse_value(text)
    if name in KEYS:
        if name in _TEXT_KEYS and not isinstance(value, str | None):
            value = text
        try:
            config[name] = read_key(name, value)
        except UsageError as error:
            if isinstance(value, tuple) and re.fullmatch(r"\d+(,\d+)+", text.strip()):
                raise UsageError(f"{error} {text!r} was read as a list: {_COMMA_FIX}") from None
            raise
    elif name in SECTIONS or name in OPEN_SECTIONS:
        config[name] = value
    elif any(name.startswith(section + ".") for section in OPEN_SECTIONS):
        _set_user_key(config, name, text, value)
    else:
        raise UnknownKeyError.of(name)


def _set_user_key(config: ConfigDict, name: str, text: str, value: object) -> None:
    known = dict(flatten(config))
    if name not in known and not name.startswith("optimizer.options."):
        section = name.partition(".")[0]
        hint = suggest(name, [key for key in known if key.startswith(section + ".")])
        raise UsageError(f"The config file does not set {name!r}, so nothing would read it. {hint}")
    parent, _, key = name.rpartition(".")
    with config[parent].ignore_type():
        config[parent][key] = _cast_like(known.get(name), name, text, value)


def _cast_like(old: Any, name: str, text: str, value: Any) -> Any:
    """Casts `value`, parsed from `text`, to the type of `old`, the key's value in the file."""
    if old is None or value is None:
        return value
    if isinstance(old, LeftOut):
        return text
    if isinstance(old, bool):
        if value not in (True, False):
            raise UsageError(f"{name}={text} is not valid: it must be True or False.")
        return bool(value)
    if isinstance(old, int | float):
        if isinstance(value, bool) or not isinstance(value, int | float):
            hint = f" It was read as a list: {_COMMA_FIX}" if isinstance(value, tuple) else ""
            raise UsageError(f"{name}={text} is not valid: it must be a number, like {old}.{hint}")
        return type(old)(value) if isinstance(old, float) or float(value).is_integer() else value
    if isinstance(old, tuple | list):
        return type(old)(value if isinstance(value, tuple | list) else [value])
    if isinstance(old, str) or hasattr(old, "__fspath__"):
        return type(old)(value if isinstance(value, str) else text)
    raise UsageError(
        f"{name} holds a {type(old).__name__}, which text cannot replace. Change it in the file."
    )
