"""The JSON Lines files of a run, which a kill may tear and a user may edit."""

import json
import re
from typing import Any

from etils import epath

from meshfit.configs.errors import UsageError
from meshfit.store import store_of


def append_line(path: epath.Path, record: dict[str, Any]) -> None:
    store_of(path).append_line(path, json.dumps(record).encode() + b"\n")


def read_lines(path: epath.Path) -> list[dict[str, Any]]:
    """The records of a JSON Lines file. A line torn by a kill is passed over."""
    return parse_lines(path.read_bytes(), path)[0] if path.exists() else []


def parse_lines(content: bytes, where: object) -> tuple[list[dict[str, Any]], list[str]]:
    """The records, and the other lines, apart from a last record that a kill cut short."""
    lines = re.split(r"[\r\n]", content.decode("utf-8-sig", "replace"))
    records, foreign = [], []
    for number, line in enumerate(lines, 1):
        is_torn = number == len(lines) and '{"step": '.startswith(line[:9])
        if record := _record(line):
            records.append(record)
        elif line.strip() and not is_torn:
            foreign.append(line)
    if any(re.search("s\0+t\0+e\0+p", line) for line in foreign):
        raise UsageError(
            f"{where} has been saved as UTF-16 or UTF-32. Save it as UTF-8. It was not changed."
        )
    return records, foreign


def _record(line: str) -> dict[str, Any] | None:
    try:
        record = json.loads(line.lstrip("\ufeff"))  # Files that were joined have several.
    except json.JSONDecodeError:
        return None
    # A trip through a data frame can turn step 100 into 100.0.
    step = record.get("step") if isinstance(record, dict) else None
    is_whole = isinstance(step, int | float) and step % 1 == 0
    return record | {"step": int(record["step"])} if is_whole else None
