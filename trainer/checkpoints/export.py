"""Writes a model's arrays as safetensors."""

from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np
from jax.sharding import NamedSharding

from meshfit import trees
from meshfit.cluster import hosts
from meshfit.configs.errors import UsageError


def export(arrays: Mapping[str, jax.Array], out: Path, replicated: NamedSharding) -> int:
    """Returns the number of arrays written. They pass through the lead host's memory."""
    import safetensors.numpy

    gather = jax.jit(lambda x: x, out_shardings=replicated)
    on_host = {}
    for name, array in arrays.items():
        if not trees.is_key(array):
            whole = array if array.is_fully_addressable else gather(array).block_until_ready()
            if hosts.is_lead():
                on_host[name] = np.asarray(whole, order="C")

    def write() -> int:
        partial = out.with_name(f".{out.name}.partial")
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            safetensors.numpy.save_file(on_host, partial)
            partial.replace(out)
        except (OSError, safetensors.SafetensorError) as error:
            if partial.is_file():
                partial.unlink()
            raise UsageError(f"--out {out} cannot be written: {error}") from None
        return len(on_host)

    return hosts.from_lead(write)
