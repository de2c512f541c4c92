"""What `verify` answers."""

import dataclasses

from meshfit.units import format_table


@dataclasses.dataclass(frozen=True)
class Difference:
    size: float = 0.0
    array: str = ""

    def __str__(self) -> str:
        return f"{self.size:.1e} {self.array}" if self.size else "0"


@dataclasses.dataclass(frozen=True)
class Comparison:
    """`verdict` is one of: same, rounding, random draws, per microbatch, skipped, DIFFERENT."""

    name: str
    verdict: str
    # The largest difference in one array's gradient, over the global norm of all gradients.
    gradients: Difference = Difference()
    # The largest difference in one variable, over its norm or 1, whichever is more.
    state: Difference = Difference()
    cause: str = ""
    # The same for the totals, or the collected rows, of one metric.
    metrics: Difference = Difference()


@dataclasses.dataclass(frozen=True, repr=False)
class Verification:
    """Print it, or read `ok` and `comparisons`. It is true if `ok`."""

    comparisons: list[Comparison]

    @property
    def ok(self) -> bool:
        return all(c.verdict != "DIFFERENT" for c in self.comparisons)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        rows = [
            (c.name, str(c.gradients), str(c.state), str(c.metrics), c.verdict)
            for c in self.comparisons
        ]
        table = format_table(
            [("against one device", "gradients", "model state", "metrics", "verdict"), *rows]
        )
        causes = [f"{c.name}: {c.cause}" for c in self.comparisons if c.cause]
        end = "The strategies agree." if self.ok else "The strategies DISAGREE."
        return "\n".join([table, "", *causes, end])
