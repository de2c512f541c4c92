"""One self-contained HTML page about one or more runs."""

import io
import json
import os
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from types import UnionType
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from meshfit.checkpoints import steps
from meshfit.checkpoints.lines import read_lines
from meshfit.checkpoints.workdir import Workdir
from meshfit.configs import credentials, stored
from meshfit.errors import UsageError, some_of
from meshfit.export.owning import Claim
from meshfit.export.writing import replace_file
from meshfit.reporting import heatmaps
from meshfit.reporting.writers import SPIKES, is_step_number
from meshfit.step.array_norms import is_norm
from meshfit.trees import Json
from meshfit.units import format_bytes

_SPEED = ("examples_per_second", "data_wait", "mfu")
_NOT_CURVES = ("step", "split", "examples", "straggler")
_MOST_POINTS = 1000
_MOST_SPIKES = 200
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8"><title>meshfit report</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 14px/1.45 system-ui, sans-serif; color: #1c2330; background: #fff;
       max-width: 1240px; margin: 24px auto; padding: 0 20px }
h1 { font-size: 22px; margin: 0 0 12px } h2 { font-size: 17px; margin: 24px 0 8px }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(290px, 1fr)); gap: 12px }
figure { margin: 0 } figcaption { font-weight: 600; overflow-wrap: anywhere }
svg { width: 100%; height: auto } .scroll { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: 4px 20px 4px 0; white-space: pre-wrap;
         border-bottom: 1px solid #e3e6eb }
i { display: inline-block; width: 10px; height: 10px; border-radius: 5px; margin-right: 6px }
summary { cursor: pointer; margin: 6px 0 } p { color: #5a6474; margin: 4px 0 }
"""
_HEAD += f"{heatmaps.STYLE}</style><h1>meshfit report</h1>"


class _Markup(str):
    """Text that is HTML already. Everything else is escaped on its way into the page."""


class _Curve(NamedTuple):
    steps: Sequence[int]
    values: Sequence[float]
    colour: str
    resumes: Sequence[int]


def _draw_svg(curves: Sequence[_Curve], is_share: bool, from_zero: bool) -> str:
    """Draws a chart as SVG. No text of the user's goes into it: names are added in HTML."""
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


class _Run:
    def __init__(self, folder: Workdir, name: str, index: int) -> None:
        self.config = stored.flat_values(folder.read_config())
        self.lines = read_lines(folder.metrics)
        self.starts = read_lines(folder.starts)
        self.last = self.starts[-1] if self.starts else {}
        self.bytes = self.last.get("bytes_per_device", {})
        self.best = steps.read_best(folder.checkpoints)
        self.colour = _COLOURS[index % len(_COLOURS)]
        self.label = _Markup(f'<i style="background:{self.colour}"></i>{escape(name)}')

    def curve(self, split: str, name: str) -> _Curve:
        lines = [x for x in self.lines if x.get("split") == split and name in x]
        values = [x[name] if isinstance(x[name], int | float) else float("nan") for x in lines]
        resumes = [start["step"] for start in self.starts if start["step"]]
        return _Curve([x["step"] for x in lines], values, self.colour, resumes)


def write_report(workdirs: Sequence[str], out: Path, overwrite: bool = False) -> None:
    folders = [Workdir(path) for path in workdirs]
    names = [folder.path.name for folder in folders]
    if len(set(names)) < len(names):
        names = [os.fspath(path) for path in workdirs]
    runs = [_Run(folder, names[i], i) for i, folder in enumerate(folders)]
    if out.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--out {out} must end in .html.")
    sections = [_overview, _curves, _norms, _spikes, _latest, _resumes, _config, _memory]
    claim = Claim("report", "a report", overwrite)
    parts = [_HEAD, *(section(runs) for section in sections), f"</html><!-- {claim.stamp} -->"]
    replace_file(
        str(out), claim, lambda file: file.write_text("\n".join(parts), "utf-8", "replace")
    )


def _table(head: Iterable[object], rows: Iterable[Iterable[object]]) -> str:
    def row(cells: Iterable[object], tag: str) -> str:
        texts = (cell if isinstance(cell, _Markup) else escape(str(cell)) for cell in cells)
        return "<tr>" + "".join(f"<{tag}>{text}</{tag}>" for text in texts) + "</tr>"

    body = "".join(row(cells, "td") for cells in rows)
    return f'<div class="scroll"><table>{row(head, "th")}{body}</table></div>'


def _overview(runs: Sequence[_Run]) -> str:
    def row(run: _Run) -> tuple[object, ...]:
        step = max((line["step"] for line in run.lines), default=0)
        strategy, devices = run.last.get("strategy", ""), run.last.get("devices", "")
        state = format_bytes(sum(run.bytes.values()))
        return run.label, step, strategy, devices, run.config.get("batch_size", ""), state

    rows = map(row, runs)
    return _table(("run", "step", "strategy", "devices", "global batch", "state per device"), rows)


def _logged(runs: Sequence[_Run], kinds: type | UnionType) -> list[tuple[str, str]]:
    """Each (split, name) that has values of these types, in the order first logged."""
    found = (
        (line.get("split", ""), name)
        for run in runs
        for line in run.lines
        if line.get("split") != SPIKES
        for name, value in line.items()
        if name not in _NOT_CURVES and isinstance(value, kinds)
    )
    return [key for key in dict.fromkeys(found) if not (key[0] == "train" and is_norm(key[1]))]


def _curves(runs: Sequence[_Run]) -> str:
    def figure(split: str, name: str) -> str:
        curves = [curve for run in runs if (curve := run.curve(split, name)).steps]
        svg = _draw_svg(curves, is_share=name in _SPEED[1:], from_zero=name in _SPEED)
        return f"<figure><figcaption>{escape(f'{split}/{name}')}</figcaption>{svg}</figure>"

    keys = [key for key in _logged(runs, int | float) if not is_step_number(key[1])]
    keys.sort(key=lambda key: key[1] in ("grad_norm", "grad_norm_max", "learning_rate"))
    if not keys:
        return "<h2>Curves</h2><p>Nothing has been logged yet.</p>"
    learning, speed = (
        "".join(figure(*key) for key in keys if (key[1] in _SPEED) == is_speed)
        for is_speed in (False, True)
    )
    return (
        f'<h2>Curves</h2><p>Dotted lines mark resumes.</p><div class="charts">{learning}</div>'
        f'<h2>Speed and data wait</h2><div class="charts">{speed}</div>'
    )


def _norms(runs: Sequence[_Run]) -> str:
    drawn = [f"<h3>{run.label}</h3>{html}" for run in runs if (html := heatmaps.draw(run.lines))]
    if not drawn:
        return ""
    return (
        "<h2>Norms by layer</h2><p>Each band is one array, with its first layer at the top. The "
        f"colours are on a log scale, and orange is exactly zero.</p>{''.join(drawn)}"
    )


def _spikes(runs: Sequence[_Run]) -> str:
    def row(run: _Run, line: Json) -> tuple[object, ...]:
        norms = (line.get(name) for name in ("grad_norm", "median"))
        batch = some_of(line.get("examples", ()), 32)
        if "positions" in line:
            batch = f"positions {' to '.join(map(str, line['positions']))}"
        shown = (f"{x:.4g}" if isinstance(x, float) else "not finite" for x in norms)
        return run.label, line["step"], line.get("phase", ""), *shown, batch

    rows = [row(run, x) for run in runs for x in run.lines if x.get("split") == SPIKES]
    if not rows:
        return ""
    head = ("run", "step", "phase", "gradient norm", "recent median", "examples")
    rest = f"<p>metrics.jsonl has all {len(rows):,}.</p>" if len(rows) > _MOST_SPIKES else ""
    return f"<h2>Skipped spikes</h2>{_table(head, rows[:_MOST_SPIKES])}{rest}"


def _latest(runs: Sequence[_Run]) -> str:
    def cell(run: _Run, split: str, name: str) -> str:
        values = [x[name] for x in run.lines if x.get("split") == split and name in x]
        value = values[-1] if values else ""
        if isinstance(value, list):
            return "\n".join(map(str, [*value[:20], "..."] if len(value) > 20 else value))
        return (
            f"{value:.5g}" if isinstance(value, float) else "not finite" if value is None else value
        )

    rows = [(f"{s}/{n}", *(cell(run, s, n) for run in runs)) for s, n in _logged(runs, object)]
    if any(run.best for run in runs):
        rows.append(
            ("best checkpoint", *(steps.describe_best(r.best) if r.best else "" for r in runs))
        )
    return "<h2>Last values</h2>" + _table(("", *(run.label for run in runs)), rows)


def _resumes(runs: Sequence[_Run]) -> str:
    def row(run: _Run, start: Json) -> tuple[object, ...]:
        time = start.get("time", "")[:19].replace("T", " ")
        strategy, devices = start.get("strategy", ""), start.get("devices", "")
        changes = "\n".join(map(_without_credentials, start.get("changes", ())))
        return run.label, start["step"], time, strategy, devices, changes

    rows = [row(run, start) for run in runs for start in run.starts]
    head = ("run", "from step", "time (UTC)", "strategy", "devices", "config changes")
    return "<h2>Starts and resumes</h2>" + _table(head, rows)


def _without_credentials(change: str) -> str:
    """A run in format 1 noted their values, in lines of the form "key: old -> new"."""
    key, _, values = change.partition(": ")
    shown = [credentials.hide(key, value.strip("'")) for value in values.split(" -> ")]
    return f"{key}: changed" if credentials.HIDDEN in str(shown) else change


def _config(runs: Sequence[_Run]) -> str:
    def text(run: _Run, key: str) -> str:
        return json.dumps(run.config[key], ensure_ascii=False) if key in run.config else "not set"

    keys = sorted({key for run in runs for key in run.config})
    rows = [(key, *(text(run, key) for run in runs)) for key in keys]
    head = ("key", *(run.label for run in runs))
    whole = f"<details><summary>Every key</summary>{_table(head, rows)}</details>"
    if len(runs) == 1:
        return f"<h2>Config</h2>{whole}"
    differing = [row for row in rows if len(set(row[1:])) > 1]
    return f"<h2>Config differences</h2>{_table(head, differing)}{whole}"


def _memory(runs: Sequence[_Run]) -> str:
    parts = ("parameters", "optimizer", "other")
    rows = [
        (
            run.label,
            *(format_bytes(run.bytes.get(part, 0)) for part in parts),
            ", ".join(f"{axis}={size}" for axis, size in run.last.get("mesh", {}).items()),
        )
        for run in runs
    ]
    html = "<h2>Bytes per device</h2>" + _table(("run", *parts, "mesh"), rows)
    for run in runs:
        arrays = [_array_row(name, about) for name, about in run.last.get("arrays", {}).items()]
        table = _table(("array", "shape", "layout", "per device"), arrays)
        html += f"<details><summary>{run.label}: layout of each array</summary>{table}</details>"
    return html


def _array_row(name: str, about: Json) -> tuple[str, ...]:
    layout = ", ".join(
        f"axis {i} over {axes if isinstance(axes, str) else ' × '.join(axes)}"
        for i, axes in enumerate(about["layout"])
        if axes
    )
    size = format_bytes(about["bytes_per_device"])
    return name, f"{about['dtype']}{about['shape']}", layout or "whole", size
