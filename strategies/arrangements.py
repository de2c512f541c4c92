"""Arrangements: a strategy together with its widths.

A *width* is the number of devices along one mesh axis, such as `strategy.tensor`.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from meshfit.configs.class_names import name_of

# The widths that work only if `Strategy.supported_widths` lists them. Each names its mesh axis.
DECLARED_WIDTHS = ("stages", "experts", "sequence")


@dataclasses.dataclass(frozen=True)
class Widths:
    """The widths in `config.strategy`. The devices that they leave over split the batch."""

    replicas: int = 1
    tensor: int = 1
    sequence: int = 1
    experts: int = 1
    stages: int = 1

    @classmethod
    def of(cls, options: ConfigDict) -> "Widths":
        return cls(**{field.name: options[field.name] for field in dataclasses.fields(cls)})

    @property
    def product(self) -> int:
        return math.prod(vars(self).values())

    @property
    def used(self) -> dict[str, int]:
        """The widths that are above 1."""
        return {key: n for key, n in vars(self).items() if n > 1}

    @property
    def declared(self) -> dict[str, int]:
        """The widths of `DECLARED_WIDTHS` that are above 1."""
        return {key: n for key, n in self.used.items() if key in DECLARED_WIDTHS}


class Axis(NamedTuple):
    """A mesh axis. One that splits nothing has the name None, and is false."""

    name: str | None = None
    width: int = 1

    def __bool__(self) -> bool:
        return self.name is not None

    def if_it_divides(self, size: int) -> "Axis":
        return self if size % self.width == 0 else Axis()


class Axes(NamedTuple):
    """The mesh axis for each kind of model parallelism."""

    tensor: Axis = Axis()
    sequence: Axis = Axis()
    experts: Axis = Axis()
    stages: Axis = Axis()

    @classmethod
    def of(cls, sizes: Mapping[str, int]) -> "Axes":
        """`sizes` has the widths of a mesh's axes, by name."""
        return cls(**{n: Axis(n, sizes[n]) for n in cls._fields if sizes.get(n, 1) > 1})


@dataclasses.dataclass(frozen=True)
class Arrangement:
    """A strategy, by its name or class, with its widths."""

    strategy: str | type
    widths: Widths = Widths()

    @classmethod
    def of(cls, options: ConfigDict) -> "Arrangement":
        return cls(options.name, Widths.of(options))

    @property
    def name(self) -> str:
        """The strategy's name, as a config file would have it."""
        return name_of(self.strategy) or str(self.strategy)

    @property
    def options(self) -> dict[str, Any]:
        """The keys of `config.strategy` that choose this arrangement."""
        return {"name": self.strategy, **vars(self.widths)}

    @property
    def changes(self) -> dict[str, Any]:
        """`options` by dotted key, for `with_changes`."""
        return {f"strategy.{key}": value for key, value in self.options.items()}

    def __str__(self) -> str:
        widths = [f"{key}={n}" for key, n in self.widths.used.items()]
        return " ".join([getattr(self.strategy, "__name__", self.name), *widths])


def nearest_widths(key: str, width: int, *sizes: int) -> str:
    """A sentence that offers the widths on either side of `width` that divide all of `sizes`."""
    common = math.gcd(*sizes)
    works = [n for n in range(1, common + 1) if common % n == 0]
    nearest = [n for n in works if n < width][-1:] + [n for n in works if n > width][:1]
    return f"Use strategy.{key}={' or '.join(map(str, nearest))}."
