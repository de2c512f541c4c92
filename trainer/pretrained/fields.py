"""Reads the fields of a `transformers` config, with errors that name the field and the model."""

from pathlib import Path
from typing import Any

from meshfit.configs import limits, stored, values
from meshfit.errors import UsageError
from meshfit.trees import Json

COUNT, LAYERS = values.whole(1, 2**24), values.whole(1, 4096)
# The values of a field that is switched off.
OFF: tuple[object, ...] = (0, {}, [])


def read_json(file: Path) -> Json:
    try:
        content = limits.read_bytes(file, limits.CONFIG_BYTES, "Check that it is a model's config.")
    except OSError as error:
        raise UsageError(
            f"{file} cannot be read ({error.strerror}). If it is a link into the Hub's cache, copy "
            "the folder again with `cp -rL`."
        ) from None
    return stored.parse_json(content, file)


class Fields:
    """A config, or a section of one. `owner` is the model that it is of."""

    def __init__(self, given: Json, owner: str, prefix: str = "") -> None:
        self.given, self.owner, self._prefix = given, owner, prefix

    def over(self, **defaults: object) -> "Fields":
        """These fields, with what `transformers` takes for those that are left out."""
        return Fields(defaults | self.given, self.owner, self._prefix)

    def section(self, name: str) -> "Fields":
        if not isinstance(given := self.given.get(name) or {}, dict):
            raise self.refusal(name)
        return Fields(given, self.owner, f"{self._prefix}{name}.")

    def read(self, name: str, reader: values.Reader, default: Any = ...) -> Any:
        if (value := self.given.get(name)) is None and default is not ...:
            return default
        where = f"In the config of {self.owner}, {self._prefix}{name}"
        return values.read_argument(where, value, reader)

    def rate(self, name: str, default: float) -> float:
        """A dropout rate."""
        return self.read(name, values.number(zero=True, below=1), default)

    def require(self, **implemented: tuple[object, ...]) -> None:
        """Refuses a field that is neither null nor one of its `implemented` values."""
        for name, allowed in implemented.items():
            if self.given.get(name) not in (None, *allowed):
                raise self.refusal(name)

    def refusal(self, name: str, but: str = "") -> UsageError:
        return UsageError(
            f"The config of {self.owner} has {self._prefix}{name}={self.given.get(name)!r:.200}, "
            f"which from_hub does not implement{but}. Choose another model, or write your own, and "
            "load these weights with init_from and weight_names."
        )
