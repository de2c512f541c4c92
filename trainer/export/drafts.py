"""Writes an exported folder beside its place, and then swaps it in, keeping the user's files."""

import contextlib
import json
import math
import os
import re
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from etils import epath

from meshfit.cluster import hosts
from meshfit.configs import limits
from meshfit.console import notice
from meshfit.errors import some_of
from meshfit.export.owning import Claim
from meshfit.export.writing import Piece, on_lead, on_the_lead, save_arrays
from meshfit.trees import Json
from meshfit.weights.origins import COMPANIONS, TOKENIZER, file_hash, is_among
from meshfit.weights.tensor_files import INDEX, SINGLE

SHARD_BYTES = 2 * 2**30
# Names the folder's owner, and has the hash of each file that was written.
MANIFEST = "meshfit_export.json"
# Files that a loader would take in place of the new ones, or on top of them.
_DECISIVE = re.compile(
    r"(adapter_)?(config\.json|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?)"
)


class Draft:
    """A folder that is being filled, beside the one that it will replace."""

    def __init__(self, out: Path) -> None:
        self.out = out
        self._partial = out.with_name(f".{out.name}.partial")
        self._previous = out.with_name(f".{out.name}.previous")

    def add_json(self, name: str, content: Json) -> None:
        text = json.dumps(content, indent=2) + "\n"
        on_lead(self.out, lambda: (self._partial / name).write_text(text))

    def add_arrays(self, name: str, pieces: Sequence[Piece]) -> None:
        arrays = on_the_lead(pieces)
        on_lead(self.out, lambda: save_arrays(arrays, self._partial / name))

    def add_shards(self, pieces: Sequence[Piece]) -> None:
        """Writes safetensors of up to `SHARD_BYTES` each. The host holds one at a time."""
        sizes = [math.prod(piece.shape) * piece.dtype.itemsize for piece in pieces]
        shards, room = list[list[Piece]](), 0
        for piece, size in zip(pieces, sizes, strict=True):
            if size > room or not shards:
                shards.append([])
                room = SHARD_BYTES
            shards[-1].append(piece)
            room -= size
        if len(shards) == 1:
            return self.add_arrays(SINGLE, pieces)
        files: dict[str, str] = {}
        for number, shard in enumerate(shards, 1):
            self.add_arrays(file := f"model-{number:05}-of-{len(shards):05}.safetensors", shard)
            files |= {piece.name: file for piece in shard}
        self.add_json(INDEX, {"metadata": {"total_size": sum(sizes)}, "weight_map": files})

    def _begin(self, claim: Claim, copies: Mapping[str, Path]) -> None:
        self._settle()  # An export may have been killed as it took the place of another.
        self._check(claim, copies)
        shutil.rmtree(self._partial, ignore_errors=True)
        self._partial.mkdir(parents=True)
        for name, file in copies.items():
            (self._partial / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, self._partial / name)

    def _check(self, claim: Claim, copies: Mapping[str, Path]) -> None:
        claim.check_place(epath.Path(self.out))
        held = sorted(os.listdir(self.out)) if self.out.exists() else []
        if claim.overwrite or not held:
            return
        if claim.is_read(epath.Path(self.out)):
            claim.refuse(self.out, "is read by this run")
        if _manifest(self.out).get("owner") != claim.owner:
            claim.refuse(self.out, f"has files ({some_of(held, 3)}), and is not {claim.what}")
        in_the_way = [
            name
            for name in _users_files(self.out, ())
            if _DECISIVE.fullmatch(name)
            or (name in copies and file_hash(self.out / name) != file_hash(copies[name]))
        ]
        if in_the_way:
            claim.refuse(self.out, f"has files that you edited or added: {some_of(in_the_way, 4)}")

    def _finish(self, manifest: Json) -> None:
        hashes = {name: file_hash(self._partial / name) for name in _files(self._partial)}
        (self._partial / MANIFEST).write_text(json.dumps(manifest | {"files": hashes}, indent=2))
        if self.out.exists():
            self.out.rename(self._previous)
        try:
            self._partial.rename(self.out)
        finally:
            self._settle()

    def _settle(self) -> None:
        """Deletes the earlier export, but keeps what the user has added, such as a model card."""
        if not self._previous.exists():
            return
        if not self.out.exists():
            self._previous.rename(self.out)
            return
        new = _files(self.out)
        outdated = self._outdated(_users_files(self._previous, new), new)
        if outdated:
            notice(f"Removed from {self.out}, with the model that it held: {some_of(outdated, 8)}.")
        for name in _users_files(self._previous, {*new, *outdated}):
            (self.out / name).parent.mkdir(parents=True, exist_ok=True)
            (self._previous / name).replace(self.out / name)
        for folder, _, _ in os.walk(self._previous):  # Git needs its empty ones.
            if not os.listdir(folder):
                (self.out / Path(folder).relative_to(self._previous)).mkdir(
                    parents=True, exist_ok=True
                )
        shutil.rmtree(self._previous.rename(self._partial))

    def _outdated(self, left: Sequence[str], new: Sequence[str]) -> list[str]:
        """Those of the files `left` from before that a loader would mix with the `new` ones."""
        is_same_run = _manifest(self._previous).get("owner") == _manifest(self.out).get("owner")
        held_a_model = any(map(_DECISIVE.fullmatch, _files(self._previous)))
        has_tokenizer = any(is_among(name, TOKENIZER) for name in new)
        drops = held_a_model and has_tokenizer and not is_same_run
        return [
            name
            for name in left
            if _DECISIVE.fullmatch(name) or (drops and is_among(name, COMPANIONS))
        ]


def _files(folder: Path) -> list[str]:
    found = (x for x in folder.rglob("*") if x.is_symlink() or not x.is_dir())
    return sorted(str(x.relative_to(folder)) for x in found)


def _users_files(folder: Path, but: Collection[str]) -> list[str]:
    """The files in a folder that its export did not write, or that were edited since."""
    written = _manifest(folder).get("files", {})
    return [
        name
        for name in _files(folder)
        if name != MANIFEST and name not in but
        if not (name in written and (folder / name).is_file())
        or written[name] != file_hash(folder / name)
    ]


def _manifest(folder: Path) -> Json:
    try:
        content = limits.read_bytes(folder / MANIFEST, limits.CONFIG_BYTES, "")
        manifest = limits.load_json(content, MANIFEST)
        return manifest if isinstance(manifest["files"], dict) else {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


@contextlib.contextmanager
def drafted(out: Path, claim: Claim, step: int, copies: Mapping[str, Path]) -> Iterator[Draft]:
    """Yields a `Draft` with `copies` in it, which replaces `out` if the `with` block succeeds."""
    draft = Draft(out)
    on_lead(out, lambda: draft._begin(claim, copies))
    try:
        yield draft
        on_lead(out, lambda: draft._finish({"step": step, "owner": claim.owner}))
    finally:
        if hosts.is_lead():
            shutil.rmtree(draft._partial, ignore_errors=True)
