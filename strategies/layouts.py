"""A way to split the work: a strategy, and the widths of its mesh."""

import dataclasses
import math
from typing import Any

from ml_collections import ConfigDict

from meshfit.configs.names import name_of

# The widths that a strategy has to declare. Each is also the name of its mesh axis.
SPLITS = ("stages", "experts", "sequence")


@dataclasses.dataclass(frozen=True)
class Widths:
    """Each is a key of `config.strategy`. The devices that they leave over split the batch."""

    replicas: int = 1
    tensor: int = 1
    sequence: int = 1
    experts: int = 1
    stages: int = 1

    @classmethod
    def of(cls, options: ConfigDict) -> "Widths":
        return cls(**{field.name: options.get(field.name, 1) for field in dataclasses.fields(cls)})

    @property
    def product(self) -> int:
        return math.prod(vars(self).values())

    @property
    def splits(self) -> dict[str, int]:
        """Those of `SPLITS` that are above 1."""
        return {key: n for key, n in vars(self).items() if key in SPLITS and n > 1}


@dataclasses.dataclass(frozen=True)
class Layout:
    strategy: str | type
    widths: Widths = Widths()

    @classmethod
    def of(cls, options: ConfigDict) -> "Layout":
        return cls(options.name, Widths.of(options))

    @property
    def name(self) -> str:
        """As it would be written in a config."""
        return name_of(self.strategy) or str(self.strategy)

    @property
    def options(self) -> dict[str, Any]:
        """For `config.strategy`."""
        return {"name": self.strategy, **vars(self.widths)}

    @property
    def changes(self) -> dict[str, Any]:
        """The same, by dotted key."""
        return {f"strategy.{key}": value for key, value in self.options.items()}

    def __str__(self) -> str:
        widths = [f"{key}={n}" for key, n in vars(self.widths).items() if n > 1]
        return " ".join([getattr(self.strategy, "__name__", self.name), *widths])


def nearest_widths(key: str, width: int, *sizes: int) -> str:
    """Advice: the widths on either side of `width` that divide all of `sizes`."""
    common = math.gcd(*sizes)
    works = [n for n in range(1, common + 1) if common % n == 0]
    nearest = [n for n in works if n < width][-1:] + [n for n in works if n > width][:1]
    return f"Use strategy.{key}={' or '.join(map(str, nearest))}."
