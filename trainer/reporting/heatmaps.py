"""Draws the norms of `log_norms` as pictures of layers against steps, in HTML and inline SVG."""

import collections
import itertools
import math
import re
from collections.abc import Sequence
from html import escape

import matplotlib
import numpy as np
from matplotlib.colors import to_hex

from meshfit.step.array_norms import is_norm
from meshfit.trees import Json

STYLE = """
.heat { display: grid; grid-template-columns: fit-content(45%) 1fr; gap: 2px 10px;
        align-items: center; margin: 4px 0 16px; font-size: 12px }
.heat span { overflow-wrap: anywhere } .heat svg { display: block; background: #f3f4f6 }
.ends { display: flex; justify-content: space-between; color: #5a6474 }
"""
_MOST_COLUMNS, _WIDTH, _SHADES = 100, 1000, 32
_COLOURS = [*map(to_hex, matplotlib.colormaps["viridis"](np.linspace(0, 1, _SHADES))), "#d55e00"]
_ZERO, _BLANK = _SHADES, -1


def draw(lines: Sequence[Json]) -> str:
    """A figure for each kind of norm in a run's log. Empty if it has none."""
    training = [line for line in lines if line.get("split") == "train"]
    kinds = collections.defaultdict[str, list[str]](list)
    for name in filter(is_norm, dict.fromkeys(itertools.chain.from_iterable(training))):
        kinds[name.partition("/")[0]].append(name)
    return "".join(_figure(kind, names, training) for kind, names in kinds.items())


def _figure(kind: str, names: list[str], lines: Sequence[Json]) -> str:
    has_any = [i for i, line in enumerate(lines) if not line.keys().isdisjoint(names)]
    start = lines[has_any[0] - 1]["step"] if has_any[0] else 0
    lines = lines[has_any[0] : has_any[-1] + 1]
    values = np.array([[_number(line.get(name)) for line in lines] for name in names])
    each = math.ceil(len(lines) / _MOST_COLUMNS)
    columns = np.split(np.arange(len(lines)), range(each, len(lines), each))
    # The largest, since a mean would hide a spike.
    values = np.stack([np.fmax.reduce(values[:, own], axis=1) for own in columns], axis=1)
    steps = np.array([start, *(lines[own[-1]]["step"] for own in columns)])
    edges = np.round((steps - start) / max(steps[-1] - start, 1) * _WIDTH).astype(int)

    positive = values[values > 0]
    least, most = (positive.min(), positive.max()) if positive.size else (1.0, 1.0)
    with np.errstate(all="ignore"):
        share = (np.log(values) - np.log(least)) / (np.log(most) - np.log(least) or 1)
    shades = np.select([values > 0, values == 0], [np.round(share * (_SHADES - 1)), _ZERO], _BLANK)

    cells = [
        f"<span>{escape(label)}</span>{_svg(shades[rows].astype(int), edges)}"
        for label, rows in _bands([name.partition("/")[2] for name in names]).items()
    ]
    scale = _svg(np.arange(_SHADES)[None], np.linspace(0, _WIDTH, _SHADES + 1).astype(int))
    cells += [_ends("step", str(start), str(steps[-1])), f"<span>norm</span>{scale}"]
    cells.append(_ends("", f"{least:.3g}", f"{most:.3g}"))
    caption = f"<figcaption>{escape(kind)}</figcaption>"
    return f'<figure>{caption}<div class="heat">{"".join(cells)}</div></figure>'


def _number(value: object) -> float:
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else math.nan


def _bands(paths: Sequence[str]) -> dict[str, list[int]]:
    """The indices of the paths that differ only in their layers' numbers, in order, by label."""
    alike = collections.defaultdict[tuple[str, ...], list[int]](list)
    for i, path in enumerate(paths):
        alike[tuple(re.split(r"(?<![^/])\d+(?![^/])|(?<=_)\d+(?=/)", path))].append(i)
    bands = {}
    for parts, rows in alike.items():
        rows.sort(key=lambda i: [int(number) for number in re.findall(r"\d+", paths[i])])
        bands[paths[rows[0]] if len(rows) == 1 else f"{'*'.join(parts)} × {len(rows)}"] = rows
    return bands


def _svg(shades: np.ndarray, edges: np.ndarray) -> str:
    """A row of cells for each row of `shades`. One path for each colour keeps the page small."""
    strokes = collections.defaultdict[int, list[str]](list)
    for y, row in enumerate(shades.tolist()):
        end = 0
        for shade, run in itertools.groupby(row):
            start, end = end, end + len(list(run))
            strokes[shade].append(f"M{edges[start]} {y}H{edges[end]}")
    strokes.pop(_BLANK, None)
    paths = (f'<path stroke="{_COLOURS[i]}" d="{"".join(d)}"/>' for i, d in strokes.items())
    count = len(shades)
    height = max(16, min(8 * count, 160), count)
    return (
        f'<svg viewBox="0 -0.5 {_WIDTH} {count}" preserveAspectRatio="none" '
        f'shape-rendering="crispEdges" style="height:{height}px">{"".join(paths)}</svg>'
    )


def _ends(label: str, left: str, right: str) -> str:
    return f'<span>{label}</span><div class="ends"><span>{left}</span><span>{right}</span></div>'
