"""Which keys each query attends to."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Pattern:
    """The static part of a call of `attention`, which every kernel takes."""

    causal: bool
    window: int | None  # Only with `causal`, and shorter than the keys.
    scale: float
