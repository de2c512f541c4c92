"""Metrics that are not means. Return them from `loss`, beside `"loss"`.

Each is computed once, from every row, so it is exact on any devices and for a last
batch of any size.
"""

from meshfit.metrics.collecting import Collect, auroc, average_precision
from meshfit.metrics.counting import Sum, confusion_matrix, f1, perplexity

__all__ = ["Collect", "Sum", "auroc", "average_precision", "confusion_matrix", "f1", "perplexity"]
