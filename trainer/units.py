"""Formats sizes, speeds, counts and tables for printing."""

from collections.abc import Sequence


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024 or unit == "GiB":
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{count:,.{2 if count < 10 else 1}f} {unit}"


def format_speed(speed: float) -> str:
    return f"{speed:,.{2 if speed < 10 else 0}f} examples/s"


def plural(count: int, noun: str) -> str:
    if count != 1:
        noun += "es" if noun.endswith(("ch", "ss")) else "s"
    return f"{count:,} {noun}"


def format_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
