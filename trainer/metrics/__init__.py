"""Metrics that are not means. Return them from `loss`, beside `"loss"`.

Each is computed once, from totals over every row, so it is exact on any devices and for a last
batch of any size.
"""

from meshfit.metrics.counting import Sum, auroc, confusion_matrix, f1, perplexity

__all__ = ["Sum", "auroc", "confusion_matrix", "f1", "perplexity"]
