"""The JSON Lines files of a run, which a kill may tear and a user may edit."""

import io
from typing import BinaryIO, cast

from etils import epath

from meshfit.configs import limits
from meshfit.errors import UsageError
from meshfit.store import store_of
from meshfit.trees import Json


def encode(record: Json) -> bytes:
    what = f"The log line of step {record['step']}"
    return limits.dump_json(record, limits.LINE_BYTES, what, "Log less in one call.")


def add_lines(path: epath.Path, records: list[Json]) -> None:
    """Appends records by replacing the whole file, which a copied run may share by a hard link."""
    old = path.read_bytes() if path.exists() else b""
    gap = b"\n" if old[-1:] not in (b"", b"\n") else b""
    store_of(path).write_whole(path, b"".join([old, gap, *map(encode, records)]))


def read_lines(path: epath.Path) -> list[Json]:
    """The records of a JSON Lines file. A line torn by a kill is passed over."""
    return parse_lines(path)[0]


def parse_lines(path: epath.Path) -> tuple[list[Json], list[str]]:
    """Returns a file's records and its other lines, less a last record that a kill cut short."""
    records: list[Json] = []
    foreign: list[str] = []
    if not path.exists():
        return records, foreign
    with io.TextIOWrapper(cast(BinaryIO, path.open("rb")), "utf-8-sig", "surrogateescape") as file:
        for number, line in enumerate(iter(lambda: file.readline(limits.LINE_BYTES + 1), ""), 1):
            where = f"Line {number} of {path}"
            limits.require_size(len(line), limits.LINE_BYTES, where, "Remove it.")
            is_torn = line[-1] != "\n" and '{"step": '.startswith(line[:9])
            if record := _record(line, where):
                records.append(record)
            elif line.strip() and not is_torn:
                foreign.append(line.rstrip("\n"))
    if foreign and not records:
        raise UsageError(
            f"{path} has no line that meshfit can read: it begins {foreign[0][:20]!r}. Save it as "
            "UTF-8, with one JSON object on each line, or move it away. It was not changed."
        )
    return records, foreign


def _record(line: str, where: str) -> Json | None:
    try:
        # Fails on bytes that were not UTF-8, and drops the byte-order mark of a joined file.
        record = limits.load_json(line.encode().decode("utf-8-sig"), where)
    except UsageError:
        raise
    except ValueError:
        return None
    # A trip through a data frame can turn step 100 into 100.0.
    step = record.get("step") if isinstance(record, dict) else None
    is_whole = isinstance(step, int | float) and step % 1 == 0
    return record | {"step": int(record["step"])} if is_whole else None
