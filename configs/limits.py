"""Reads and writes JSON within limits on size and nesting, which docs/checkpoints.md lists."""

import json
from pathlib import Path
from typing import Any

from etils import epath

from meshfit.errors import UsageError

MAX_DEPTH = 64
CONFIG_BYTES = 16 * 2**20
LINE_BYTES = RECORD_BYTES = 64 * 2**20
INDEX_BYTES = 32 * 2**20
OVERRIDE_BYTES = 2**16


def require_size(size: int, most: int, what: object, fix: str) -> None:
    if size > most:
        limit = f"{most >> 20} MiB" if most >> 20 else f"{most >> 10} KiB"
        raise UsageError(f"{what} is over the limit of {limit}. {fix}")


def too_deep(what: object) -> UsageError:
    return UsageError(f"{what} is nested over the limit of {MAX_DEPTH} levels. Flatten it.")


def require_depth(value: object, what: object) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (nodes := [x for x in level if isinstance(x, dict | list | tuple)]):
            return
        level = [item for x in nodes for item in (x.values() if isinstance(x, dict) else x)]
    raise too_deep(what)


def read_bytes(file: Path | epath.Path, most: int, fix: str) -> bytes:
    """Reads a file of up to `most` bytes. A longer one is refused unread, with `fix` as advice."""
    with file.open("rb") as opened:
        content = opened.read(most + 1)
    require_size(len(content), most, file, fix)
    return content


def load_json(content: bytes | str, what: object, **options: Any) -> Any:
    try:
        value = json.loads(content, **options)
    except RecursionError:
        raise too_deep(what) from None
    require_depth(value, what)
    return value


def dump_json(value: object, most: int, what: object, fix: str, **options: Any) -> bytes:
    """Encodes `value` as JSON and a newline, unless the limits would refuse to read it back."""
    require_depth(value, what)
    content = json.dumps(value, **options).encode() + b"\n"
    require_size(len(content), most, what, fix)
    return content
