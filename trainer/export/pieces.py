"""A trained model's arrays, under the names and in the shapes that they are exported with."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from meshfit.configs.roles import lora_scale
from meshfit.errors import UsageError
from meshfit.export.writing import Piece, to_host
from meshfit.model.lora import DOWN, UP
from meshfit.pretrained.pretrained_spec import PretrainedSpec
from meshfit.trees import path_of, wide
from meshfit.weights.names import Name


@dataclasses.dataclass
class Pieces:
    """Turns a model's arrays into `Piece`s, merging adapters and casting as asked."""

    spec: PretrainedSpec
    arrays: Mapping[str, Any]  # Each is a JAX array, or a `Quantized` kernel, which is widened.
    replicated: NamedSharding
    dtype: str | None  # What floats are cast to, if anything.

    @functools.cached_property
    def adapters(self) -> dict[str, tuple[str, str]]:
        """Maps each adapted kernel's path to the paths of its two LoRA factors."""
        return {
            path_of(layer, "kernel"): (path_of(layer, DOWN), path_of(layer, UP))
            for layer in self.spec.adapted
        }

    def named(self, paths: Iterable[str], names: Mapping[str, Name], merge: bool) -> list[Piece]:
        """The pieces for `paths`, renamed by `names`. With `merge`, kernels include adapters."""
        pieces: dict[str, Piece] = {}
        for path in paths:
            name = names.get(path, Name((path,)))
            shape, dtype = self._published_shape(path, name, names), self._dtype(path)
            for layer, published in zip(np.ndindex(name.stacked), name.published, strict=True):
                if published in pieces:
                    raise UsageError(
                        f"weight_names gives the name {published} to {path} and to another array. "
                        "Choose one of them with --only."
                    )
                fetch = functools.partial(self._fetch, path, layer, shape, name, merge)
                pieces[published] = Piece(published, shape, dtype, fetch)
        return list(pieces.values())

    def factors(self, kernel: str, name: Name) -> list[Piece]:
        """A kernel's adapter, as `peft` names and shapes it."""
        rank, pieces = self.spec.config.lora.rank, []
        for layer, published in zip(np.ndindex(name.stacked), name.published, strict=True):
            for letter, path, shape in zip(
                "AB", self.adapters[kernel], ((-1, rank), (rank, -1)), strict=True
            ):
                size = math.prod(self.arrays[path].shape[len(name.stacked) :]) // rank
                flipped = tuple(size if n < 0 else n for n in reversed(shape))
                fetch = functools.partial(self._fetch, path, layer, flipped, _TRANSPOSED, False)
                own = f"{published.removesuffix('.weight')}.lora_{letter}.weight"
                pieces.append(Piece(own, flipped, self._dtype(path), fetch))
        return pieces

    def _dtype(self, path: str) -> np.dtype:
        own = self.arrays[path].dtype
        # A quantised kernel's scales stay as they are.
        is_cast = jnp.issubdtype(own, jnp.floating) and self.spec.whole_path(path) == path
        return jnp.dtype(self.dtype) if self.dtype and is_cast else own

    def _fetch(
        self, path: str, layer: tuple[int, ...], shape: tuple[int, ...], name: Name, merge: bool
    ) -> np.ndarray:
        array = to_host(self.arrays[path], self.replicated, layer)
        if merge and path in self.adapters:
            array = self._merged(array, path, layer)
        if not name.is_transposed:
            return array
        outputs, inputs, *sides = shape
        return np.moveaxis(array.reshape(*sides, inputs, outputs), (-1, -2), (0, 1))

    def _merged(self, kernel: np.ndarray, path: str, layer: tuple[int, ...]) -> np.ndarray:
        down, up = (
            to_host(self.arrays[one], self.replicated, layer) for one in self.adapters[path]
        )
        layers, _, _ = self.spec.matrices[path.rpartition("/")[0]].split(kernel.shape)
        rank = down.shape[-1]
        change = down.reshape(*layers, -1, rank) @ up.reshape(*layers, rank, -1)
        change *= lora_scale(self.spec.config.lora)
        return kernel.astype(wide(kernel.dtype)) + change.reshape(kernel.shape)

    def _published_shape(self, path: str, name: Name, names: Mapping[str, Name]) -> tuple[int, ...]:
        """An array's shape as published: a linear layer's split axes merged, and transposed."""
        shape = self.arrays[path].shape[len(name.stacked) :]
        module, _, leaf = path.rpartition("/")
        matrix, kernel = self.spec.matrices.get(module), names.get(path_of(module, "kernel"))
        if matrix and kernel and kernel.is_transposed and path in names:
            if leaf == "bias" and len(shape) == matrix.outputs:
                return (math.prod(shape),)
            if leaf == "kernel" and len(shape) == matrix.inputs + matrix.outputs:
                _, inputs, outputs = matrix.split(shape)
                return math.prod(outputs), math.prod(inputs)
        if not name.is_transposed:
            return shape
        if len(shape) == 2 or path in self.spec.convolutions:
            return shape[-1], shape[-2], *shape[:-2]
        if (original := self._given_shapes.get(name.published[0])) is None:
            raise UsageError(
                f"weight_names transposes {path} {shape}, and only the starting weights can say "
                "how its axes merge into two. Set init_from to them."
            )
        return tuple(original)

    @functools.cached_property
    def _given_shapes(self) -> Mapping[str, Sequence[int]]:
        if "given" in (recorded := self.spec.origins.recorded):
            return recorded["given"]
        return {name: np.shape(x) for name, x in (self.spec.given_weights() or {}).items()}


_TRANSPOSED = Name((), is_transposed=True)
