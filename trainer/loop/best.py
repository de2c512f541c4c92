"""Follows the best value of a metric, for `checkpoint.best` and early stopping."""

import math
import re
from collections.abc import Mapping
from typing import Any

from meshfit.errors import UsageError, suggest
from meshfit.loop.run import Run

_LOWER = re.compile(r"loss|error|perplexity|ppl|nll|mse|mae|bits")
_HIGHER = re.compile(r"acc|f1|auc|precision|recall|iou|bleu|psnr|reward")


class Best:
    """The best value of `[min:|max:][split/]metric`. By default, of the first held-out split."""

    def __init__(self, spec: str, run: Run, key: str) -> None:
        splits = run.held_out
        self._key = f"{key}={spec!r}"
        direction, rest = (spec[:3], spec[4:]) if spec[:4] in ("min:", "max:") else ("", spec)
        split, slash, name = rest.partition("/")
        if not (slash and split in (*splits, "train", "extra")):
            split, name = (*splits, "train")[0], rest
        self.split, self.name = split, name
        lower, higher = (bool(words.search(name.lower())) for words in (_LOWER, _HIGHER))
        if not direction and lower == higher:
            raise UsageError(
                f"{self._key} does not say which way is better. Write 'min:{rest}' or 'max:{rest}'."
            )
        self._sign = 1 if direction == "min" or (not direction and lower) else -1
        self.value: float | None = None
        self.step: int | None = None
        self._unchecked: Run | None = run
        self._check()

    def _check(self) -> None:
        """Refuses a metric that will never come, as soon as that can be known."""
        run = self._unchecked
        # What is "extra" is a callback's own.
        if not run or self.split == "extra" or (names := run.metric_names(self.split)) is None:
            return
        self._unchecked = None
        if not names:
            raise UsageError(f"{self._key} needs evaluation during training. Set eval_every.")
        if self.name not in names and "/" in self.name:
            known = suggest(self.name.partition("/")[0], ["train", *run.held_out])
            raise UsageError(f"{self._key} names no split of make_data(). {known}")
        if self.name not in names:
            raise UsageError(
                f"{self._key} names no metric that loss() gives for the split {self.split!r}. "
                f"{suggest(self.name, names)} What a callback logs is 'extra/NAME'."
            )

    def update(self, step: int, metrics: Mapping[str, Any], margin: float = 0.0) -> bool | None:
        """Whether this step is the best yet. None if the metric was not measured at it."""
        self._check()
        if self.name not in metrics.get(self.split, ()):
            return None
        value = metrics[self.split][self.name]
        if not isinstance(value, int | float):
            raise UsageError(f"{self._key} is not a single number. Follow another metric.")
        if not math.isfinite(value) or (
            self.value is not None and self._sign * (self.value - value) <= margin
        ):
            return False
        self.value, self.step = value, step
        return True

    def get_state(self) -> dict[str, Any] | None:
        metric = [self.split, self.name, self._sign]
        return (
            None
            if self.step is None
            else {"metric": metric, "value": self.value, "step": self.step}
        )

    def set_state(self, state: Mapping[str, Any] | None) -> None:
        if state and state["metric"] == [self.split, self.name, self._sign]:
            self.value, self.step = state["value"], state["step"]
