"""Random keys. They depend on the seed and a number alone, so a resume needs no random state.

Stored runs rely on how they are derived: never change it.
"""

import enum
from typing import Any

import jax


class Purpose(enum.IntEnum):
    TRAIN = 1
    EVALUATE = 2
    UPDATE = 3


def random_key(seed: int, purpose: Purpose, index: Any) -> jax.Array:
    root = jax.random.fold_in(jax.random.key(seed), 0x6D657368)
    return jax.random.fold_in(jax.random.fold_in(root, int(purpose)), index)
