"""Reads what one device sends from the text of a compiled program."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_COLLECTIVE = re.compile(
    r" (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\(([^)]*)\)"
)
_NAME = re.compile(r"%[\w.-]+")
_CALLED = re.compile(r"(?:body|calls|to_apply|true_computation|false_computation)=(%[\w.-]+)")


class Transfer(NamedTuple):
    """One array that a collective sends."""

    kind: str
    dtype: str  # As XLA writes it, such as "bf16".
    shape: tuple[int, ...]  # Of one device's share.
    devices: int  # In each group.
    repeats: int  # How often the loops around it run. One of unknown length counts once.

    @property
    def sent_bytes(self) -> float:
        """By each device, if the collective is a ring."""
        bits = re.search(r"\d+", self.dtype)
        size = self.repeats * math.prod(self.shape) * (int(bits[0]) / 8 if bits else 1)
        others = self.devices - 1
        times = {"all-gather": others, "all-reduce": 2 * others / self.devices}
        return size * times.get(self.kind, 1 if "permute" in self.kind else others / self.devices)


def transfers(text: str, devices: int) -> list[Transfer]:
    """Those of a program for so many `devices`, from `Compiled.as_text()`."""
    shapes = dict(re.findall(r"(%[\w.-]+) = (\(.*?\)|\S+) [a-z][\w-]*\(", text))
    found = []
    for line, repeats in instructions(text):
        if collective := _COLLECTIVE.search(line):
            operands = " ".join(shapes[name] for name in _NAME.findall(collective[2]))
            for dtype, sizes in re.findall(r"(\w+)\[([\d,]*)\]", operands):
                shape = tuple(int(size) for size in sizes.split(",") if size)
                group = _group_size(line) or devices
                found.append(Transfer(collective[1], dtype, shape, group, repeats))
    return found


def instructions(text: str) -> Iterator[tuple[str, int]]:
    """Each line of a program that runs, and how often. Every branch of a conditional counts."""
    bodies, lines, entry = dict[str, list[str]](), list[str](), ""
    for line in text.splitlines():
        if start := re.match(r"(ENTRY )?(%[\w.-]+) .*\{$", line):
            lines = bodies[start[2]] = []
            entry = start[2] if start[1] else entry
        else:
            lines.append(line)

    def walk(name: str, repeats: int) -> Iterator[tuple[str, int]]:
        for line in bodies[name]:
            yield line, repeats
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            branches = re.search(r"branch_computations=\{(.*?)\}", line)
            for inner in _NAME.findall(branches[1]) if branches else _CALLED.findall(line):
                yield from walk(inner, repeats * (int(trips[1]) if trips else 1))

    return walk(entry, 1)


def _group_size(line: str) -> int | None:
    """How many devices take part together, from XLA's three ways to write it. None for all."""
    if listed := re.search(r"replica_groups=\{\{(.*?)\}", line):
        return len(listed[1].split(","))
    if counted := re.search(r"replica_groups=\[\d+,(\d+)\]", line):
        return int(counted[1])
    if mesh := re.search(r"replica_groups=mesh\[(.*?)\][^{]*\{(.*?)\}", line):
        widths = dict(re.findall(r"'(\w+)'=(\d+)", mesh[1]))
        axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", mesh[2])  # Each may be a part of an axis.
        return math.prod(int(part or widths[name]) for name, part in axes)
    return None
