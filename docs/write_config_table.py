"""Writes the table of keys in config.md from the defaults."""

import re
from pathlib import Path

from meshfit.configs.keys import KEYS, OPEN_SECTIONS

PAGE = Path(__file__).with_name("config.md")


def updated(page: str) -> str:
    rows = [f"| `{name}` | `{key.default!r}` | {key.meaning} |" for name, key in KEYS.items()]
    rows += [f"| `{name}` | | {meaning} |" for name, meaning in OPEN_SECTIONS.items()]
    table = "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *rows])
    return re.sub(r"(?s)(?<=defaults. -->\n).*(?=<!-- end)", lambda _: f"\n{table}\n\n", page)


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text("utf-8")), "utf-8")
