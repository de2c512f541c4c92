"""Moves the optimizer's state between host memory and the devices."""

import collections
from collections.abc import Callable, Collection

import jax
from jax.sharding import NamedSharding

from meshfit import trees
from meshfit.model.state import State
from meshfit.step.cohorts import is_clocks
from meshfit.trees import PyTree, Shaped

HOST = "pinned_host"
# More turns hold less of the state on a device at once, and take longer to trace.
_TURNS = 8


class _UnconfirmedKind(str):
    """After compiling, JAX compares it with the None that such a GPU's results have."""

    def __ne__(self, other: object) -> bool:
        return other is not None and str(self) != other


class _OnAnAbsentHost(NamedSharding):
    """A GPU that is only compiled for lists no memories, so JAX drops a sharding's memory kind."""

    memory_kind = _UnconfirmedKind(HOST)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and super().__eq__(other)

    def __hash__(self) -> int:
        return hash((super().__hash__(), HOST))


def on_host(sharding: NamedSharding) -> NamedSharding:
    if sharding.memory_kind is None:
        return _OnAnAbsentHost(sharding.mesh, sharding.spec)
    return sharding.with_memory_kind(HOST)


def movable(opt_state: PyTree) -> list[Shaped]:
    """The arrays that `offload` moves. Counters and rates stay on the devices."""
    arrays = (x for name, x in trees.named(opt_state).items() if not is_clocks(name))
    return [x for x in arrays if x.ndim and not trees.is_key(x)]


def largest_turn(state: State) -> int:
    """About the most bytes that a turn fetches to a device, for a state that has shardings."""
    owned: collections.Counter[str | None] = collections.Counter()
    params = trees.named(state.params)
    for name, array in trees.named(state.opt_state).items():
        owned[trees.owner_of(name, params)] += trees.bytes_per_device(movable(array))
    return max([owned.total() // _TURNS, *owned.values()])


def in_turns(update: Callable[[State], State], state: State, after: jax.Array) -> State:
    """`update(state)`, with what is in host memory fetched and put back a share at a time.

    Left to itself, the compiler fetches it all before the forward pass. So each turn waits for the
    one before, and the first for `after`. A turn traces the whole update and keeps its own arrays'
    results, which is right for any optimizer; the rest is dead code.
    """
    arrays = trees.named(state)
    away = {name for name, array in arrays.items() if trees.is_offloaded(array)}
    if not away:
        return update(state)
    new: dict[str, jax.Array] = {}
    before = after

    def when_due(name: str, array: jax.Array) -> jax.Array:
        return jax.lax.optimization_barrier((array, before))[0] if name in away else array

    for names in _shares(arrays, trees.named(state.params), away):
        results = trees.named(update(trees.fetched(trees.map_named(when_due, state))))
        new |= {name: results[name] for name in names}
        sent = {n: jax.device_put(new[n], jax.memory.Space.Host) for n in names if n in away}
        sent, before = jax.lax.optimization_barrier((sent, before))
        new |= sent
    return trees.map_named(lambda name, _: new[name], state)


def _shares(
    arrays: dict[str, jax.Array], params: Collection[str], away: set[str]
) -> list[list[str]]:
    """The arrays' names in turns of about equal size, each parameter with what mirrors it."""
    owned: dict[str | None, list[str]] = {}
    for name in arrays:
        owned.setdefault(trees.owner_of(name, params), []).append(name)

    def size(names: list[str]) -> int:
        return trees.total_bytes([arrays[name] for name in names if name in away])

    turns: list[list[str]] = [[] for _ in range(_TURNS)]
    for names in sorted(owned.values(), key=size, reverse=True):
        min(turns, key=size).extend(names)
    return [names for names in turns if names]
