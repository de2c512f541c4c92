"""A way to split the work: a strategy, and the widths of its mesh."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from meshfit.configs.class_names import name_of
from meshfit.errors import UsageError

# The widths that a strategy has to declare. Each is also the name of its mesh axis.
DECLARED_WIDTHS = ("stages", "experts", "sequence")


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
        return cls(**{field.name: options[field.name] for field in dataclasses.fields(cls)})

    @property
    def product(self) -> int:
        return math.prod(vars(self).values())

    @property
    def declared(self) -> dict[str, int]:
        """Those of `DECLARED_WIDTHS` that are above 1."""
        return {key: n for key, n in vars(self).items() if key in DECLARED_WIDTHS and n > 1}


class Axis(NamedTuple):
    """A mesh axis, as a `PartitionSpec` names it. It is false, and None, if it splits nothing."""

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


def check_heads(heads: int, sequence: int, tensor: int, devices: int) -> None:
    """`layers.attention` shares out the query heads that `tensor` leaves on a device."""
    own = heads if heads % tensor else heads // tensor
    if own % sequence:
        left = f" that strategy.tensor={tensor} leaves of its {heads}" if own < heads else ""
        raise UsageError(
            f"strategy.sequence={sequence} does not divide the {own} query heads of attention"
            f"{left}. " + nearest_widths("sequence", sequence, own, devices)
        )
