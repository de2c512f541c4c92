"""Charts as SVG. No text of the user's goes through here: names are added in HTML."""

import io
from collections.abc import Sequence
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

_MOST_POINTS = 1000
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


class Curve(NamedTuple):
    steps: Sequence[int]
    values: Sequence[float]
    colour: str
    resumes: Sequence[int]


def draw(curves: Sequence[Curve], is_share: bool, from_zero: bool) -> str:
    with matplotlib.rc_context({"svg.fonttype": "none", "font.size": 9}):
        figure = Figure(figsize=(4.2, 2.3))
        figure.subplots_adjust(left=0.15, right=0.97, bottom=0.18, top=0.93)
        axes = figure.subplots()
        for curve in curves:
            points = np.array([curve.steps, curve.values], float).T
            if len(points) > _MOST_POINTS:
                points = np.array([part.mean(0) for part in np.array_split(points, _MOST_POINTS)])
            marker = "o" if len(points) < 25 else None
            axes.plot(*points.T, color=curve.colour, linewidth=1.4, marker=marker, markersize=3)
            for step in curve.resumes:
                axes.axvline(step, color=curve.colour, linestyle=":", linewidth=1)
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        if is_share:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        if from_zero:
            axes.set_ylim(0, max(axes.get_ylim()[1] * 1.05, 0.01))
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        out = io.StringIO()
        figure.savefig(
            out, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
        )
    return out.getvalue()[out.getvalue().index("<svg") :]
