"""What each device really holds, the user's own arrays included."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence

import jax

from meshfit import trees
from meshfit.units import format_bytes, format_table


@dataclasses.dataclass(frozen=True)
class Holding:
    """Arrays of one shape and dtype that some devices hold and others do not."""

    name: str | None  # The path in the trainer's state, or None for anybody else's array.
    shape: tuple[int, ...]
    dtype: str
    count: int
    devices: tuple[int, ...]
    bytes: int  # On each of those devices, for all `count` together.


@dataclasses.dataclass(frozen=True, repr=False)
class Placement:
    """Memory in use. Print it, or read `bytes` (by device id) and `uneven` (largest first)."""

    bytes: dict[int, int]
    uneven: list[Holding]

    def __repr__(self) -> str:
        text = format_table([(f"device {i}", format_bytes(n)) for i, n in self.bytes.items()])
        return f"{text}\nHeld unevenly:\n{self.describe_uneven(10)}" if self.uneven else text

    def describe_uneven(self, most: int) -> str:
        return "\n".join(
            f"  {format_bytes(h.bytes)} on device {', '.join(map(str, h.devices))}: "
            + (f"{h.count} × " if h.count > 1 else "")
            + f"{h.dtype}{list(h.shape)}, {h.name or 'not part of the training state'}"
            for h in self.uneven[:most]
        )


def bytes_off_the_mesh(devices: Sequence[jax.Device]) -> int:
    """A quick upper bound on any imbalance: an array on all of `devices` is spread evenly."""
    everywhere = set(devices)
    return sum(
        array.nbytes
        for array in jax.live_arrays(devices[0].platform)
        if array.sharding.device_set != everywhere and not trees.is_key(array)
    )


def measure(devices: Sequence[jax.Device], state: Mapping[str, jax.Array]) -> Placement:
    """Counts the live arrays on this host. `devices` are the trainer's, and `state` its arrays."""
    ours = {device.id for device in devices if device.process_index == jax.process_index()}
    held = collections.Counter(dict.fromkeys(ours, 0))
    names = {id(array): name for name, array in state.items()}
    groups: dict[tuple, list[int]] = collections.defaultdict(list)
    seen = set[tuple[int, int]]()
    # Widest first: a shard that was looked at is listed too, and shares its array's buffer.
    live = jax.live_arrays(devices[0].platform)
    arrays = [x for x in live if not (trees.is_key(x) or trees.is_offloaded(x))]
    for array in sorted(arrays, key=lambda x: (id(x) not in names, -len(x.sharding.device_set))):
        buffers = buffers_of(array)
        sizes = {device: n for (device, at), n in buffers.items() if (device, at) not in seen}
        seen.update(buffers)
        held.update(sizes)
        if any(sizes.values()) and set(sizes) != ours:
            key = (names.get(id(array)), array.shape, str(array.dtype), tuple(sorted(sizes)))
            groups[key].append(max(sizes.values()))
    uneven = [
        Holding(name, shape, dtype, len(each), ids, sum(each))
        for (name, shape, dtype, ids), each in groups.items()
    ]
    uneven = sorted(uneven, key=lambda h: -h.bytes) if len(set(held.values())) != 1 else []
    return Placement(dict(sorted(held.items())), uneven)


def buffers_of(array: jax.Array) -> dict[tuple[int, int], int]:
    """The bytes of each shard, by (device id, address). Arrays that share memory share these."""
    try:
        shards = array.addressable_shards
        return {(s.device.id, s.data.unsafe_buffer_pointer()): s.data.nbytes for s in shards}
    except RuntimeError:  # Another thread has donated it meanwhile.
        return {}
