"""Tells a command's own earlier output from anything else, which it must not replace.

A file carries a stamp that names its owner and has a hash of all its bytes.
"""

import dataclasses
import fnmatch
import hashlib
import mmap
import os
import re
from collections.abc import Collection
from pathlib import Path

from etils import epath

from meshfit.errors import UsageError
from meshfit.store import absolute, store_of

_BLANK = "0" * 32
_STAMP = re.compile(rb"meshfit-output:([0-9a-f]{16}):([0-9a-f]{32})")


@dataclasses.dataclass(frozen=True)
class Claim:
    """Who is about to write, and what must stay as it is.

    Attributes:
        identity: Text that is the same for all outputs which may replace each other.
        what: Names such an output in an error, as in "an export of this run".
        reads: Paths and patterns of the files that the run reads.
        run: The run directory, if there is one.
    """

    identity: str
    what: str
    overwrite: bool = False
    reads: Collection[str] = ()
    run: epath.Path | None = None

    @property
    def owner(self) -> str:
        return hashlib.sha256(self.identity.encode(errors="replace")).hexdigest()[:16]

    @property
    def stamp(self) -> str:
        """Text to put somewhere in the file, which `seal` then completes."""
        return f"meshfit-output:{self.owner}:{_BLANK}"

    def refuse(self, out: object, reason: str) -> None:
        if not self.overwrite:
            raise UsageError(
                f"{out} {reason}. It was not changed. Choose another --out, or give --overwrite."
            )

    def check_place(self, out: epath.Path) -> None:
        """Raises if `out`, a file or a folder, would be in the way of any run's state."""
        own = [self.run / "checkpoints", self.run / "origins"] if self.run else []
        if out == self.run or any(_is_within(out, x) or _is_within(x, out) for x in own):
            raise UsageError(
                f"--out {out} has the run's checkpoints, or is among them. Give another."
            )
        inside = (x.parent for x in (out, *out.parents) if x.name in ("checkpoints", "origins"))
        for run in (out, *inside):
            if not store_of(run).is_file(run) and (run / "starts.jsonl").exists():
                raise UsageError(f"--out {out} would damage the run in {run}. Give another.")

    def is_read(self, out: epath.Path) -> bool:
        paths = (
            os.path.realpath(os.path.expanduser(x)) if "://" not in x else x for x in self.reads
        )
        return any(
            _is_within(epath.Path(x), out) or fnmatch.fnmatchcase(str(out), x) for x in paths
        )

    def check_file(self, out: epath.PathLike) -> None:
        """Raises unless the file `out` is new, or is this owner's, unedited and not an input."""
        file, store = absolute(out), store_of(out)
        self.check_place(file)
        if store.names(file) or os.path.isdir(file):
            raise UsageError(f"--out {out} is a folder. Name a file.")
        if self.overwrite or not file.exists():
            return
        if self.is_read(file):
            self.refuse(out, "is read by this run")
        owner, is_unedited = _read_stamp(Path(store.fetch(file)))
        if owner != self.owner:
            self.refuse(out, f"is there already, and is not {self.what}")
        if not is_unedited:
            self.refuse(out, "has been edited since it was written")

    def seal(self, file: Path) -> None:
        """Completes the `stamp` in a new file with the hash of that file."""
        with open(file, "r+b") as opened, mmap.mmap(opened.fileno(), 0) as content:
            end = content.rfind(self.stamp.encode()) + len(self.stamp)
            content[end - len(_BLANK) : end] = _hash(content, end)


def _is_within(path: epath.Path, folder: epath.Path) -> bool:
    return f"{path}/".startswith(f"{str(folder).rstrip('/')}/")


def _read_stamp(file: Path) -> tuple[str | None, bool]:
    """A file's owner, and whether it is as that wrote it."""
    if not file.stat().st_size:
        return None, False
    with open(file, "rb") as opened, mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ) as content:
        start = content.rfind(b"meshfit-output:")
        if not (found := start >= 0 and _STAMP.match(content[start : start + 128])):
            return None, False
        return found[1].decode(), found[2] == _hash(content, start + found.end())


def _hash(content: mmap.mmap, stamp_end: int) -> bytes:
    """Of all bytes but the hash that ends at `stamp_end`."""
    with memoryview(content) as view:
        hashed = hashlib.sha256(view[: stamp_end - len(_BLANK)])
        hashed.update(view[stamp_end:])
    return hashed.hexdigest()[: len(_BLANK)].encode()
