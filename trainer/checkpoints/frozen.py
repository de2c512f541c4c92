"""Frozen weights, which are stored once beside the steps instead of in each of them.

A step's record lists them, and the name of their folder follows from that list. A copy is whole
before any step needs it, and is set aside only once another has taken its place.
"""

import hashlib
import itertools
import json
import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

import jax
from etils import epath

from meshfit import trees
from meshfit.checkpoints import steps
from meshfit.checkpoints.checksums import checksum_on_host, digests
from meshfit.checkpoints.record import DamageError, Record, read_record, read_slice
from meshfit.cluster import hosts
from meshfit.store import store_of

# Fewer are not worth making a step depend on another folder.
LEAST_BYTES = 2**20
# How each copy's files looked when it was known to be sound. Only a change makes us read it again.
_signatures: dict[epath.Path, object] = {}


def unchanged(arrays: Mapping[str, jax.Array], before: Mapping[str, str]) -> dict[str, str]:
    """Those digests of `before` that still hold, if their arrays are worth storing apart."""
    now = digests({name: arrays[name] for name in before})
    same = {name: digest for name, digest in before.items() if now[name] == digest}
    return same if trees.total_bytes([arrays[name] for name in same]) >= LEAST_BYTES else {}


def name_of(record: Record) -> str:
    listed = {name: [digest, record.arrays[name]] for name, digest in record.frozen.items()}
    return f"frozen-{hashlib.sha256(json.dumps(listed, sort_keys=True).encode()).hexdigest():.12}"


def _copies_in(root: epath.Path, name: str = "frozen-") -> list[epath.Path]:
    store = store_of(root)
    found = (n for n in store.names(root) if n.startswith(name) and re.fullmatch(steps.FROZEN, n))
    return [root / n for n in sorted(found) if not store.is_unfinished(root / n)]


def copies(step: epath.Path, record: Record) -> list[epath.Path]:
    """The folders with a step's frozen weights: beside it, or beside the step that it links to."""
    local = store_of(step).local_path(step)
    target = epath.Path(Path(local).resolve()) if local else step
    roots = dict.fromkeys([step.parent, target.parent])
    return [copy for root in roots for copy in _copies_in(root, name_of(record))]


def find_damage(copy: epath.Path, record: Record) -> str | None:
    """Reads a copy on this host alone, an array at a time. None if it is sound."""
    try:
        for name in record.frozen:
            if checksum_on_host(read_slice(copy, name)) != record.arrays[name]["checksum"]:
                return f"the checksum of {name} is wrong"
    except DamageError as error:
        return str(error)
    return None


def prune(root: epath.Path) -> None:
    """Removes the copies that no step needs. One that was set aside may need any of them."""
    found = _copies_in(root)
    if not found or steps.list_damaged(root):
        return
    try:
        needed = tuple(name_of(read_record(root / str(n))) for n in steps.list_steps(root))
    except DamageError:
        return
    for copy in found:
        if not copy.name.startswith(needed):
            store_of(root).remove_step(copy)


def note_sound(copy: epath.Path) -> None:
    _signatures[copy] = store_of(copy).signature(copy)


def ensure(
    root: epath.Path, record: Record, count: int, write: Callable[[epath.Path], None]
) -> None:
    """Has `write` make copies until there are `count` sound ones. Every host calls it."""
    new, damaged = hosts.from_lead(lambda: _survey(root, record, count))
    for name in new:
        write(root / name)

    def conclude() -> None:
        for name in new:
            note_sound(root / name)
        for name, cause in damaged.items():
            warnings.warn(
                f"{root / name} was damaged: {cause}. The frozen weights are stored anew, and it "
                f"was set aside as {steps.set_aside(root, name)}.",
                stacklevel=1,
            )

    hosts.from_lead(conclude)


def _survey(root: epath.Path, record: Record, count: int) -> tuple[list[str], dict[str, str]]:
    """The names of the copies to write, and what is wrong with each damaged one."""
    stem, store, damaged = name_of(record), store_of(root), {}
    for copy in (found := _copies_in(root, stem)):
        if store.signature(copy) == _signatures.get(copy):
            continue
        if cause := find_damage(copy, record):
            damaged[copy.name] = cause
        else:
            note_sound(copy)
    names = (f"{stem}-{n}" if n > 1 else stem for n in itertools.count(1))
    free = (name for name in names if name not in store.names(root))
    return list(itertools.islice(free, max(count - len(found) + len(damaged), 0))), damaged


def note_damaged(copy: epath.Path) -> None:
    _signatures.pop(copy, None)
