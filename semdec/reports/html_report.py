"""A comparison as one HTML page that needs no other file and runs no script."""

import io
from html import escape
from typing import Any

import numpy as np

from semdec.reports.variants import Comparison

_CURVES = {
    "ce": "Training loss per token",
    "ce_sampled": "Sampled training loss per token",
    "val_nll": "Validation loss per token",
    "infonce": "Training InfoNCE",
}
_MOST_POINTS = 50
SIGNATURE = "<!doctype html><!-- semdec compare -->"
_HEAD = """<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>semdec compare</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; max-width: 80rem; margin: 2rem auto; padding: 0 1rem; color: #1a1a1a }
.wide { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: .35rem .7rem; border-bottom: 1px solid #ddd }
.answers { table-layout: fixed }
.answers th { width: 15rem }
.answers td, blockquote { white-space: pre-wrap; overflow-wrap: anywhere }
blockquote { margin: 2rem 0 .5rem; padding: .5rem .7rem; background: #f3f3f3 }
.faint { color: #666 }
svg { width: 100%; height: auto }
</style>
"""


def page(comparison: Comparison) -> str:
    header, *rows = ([escape(cell) for cell in row] for row in comparison.table())
    parts = [
        SIGNATURE,
        _HEAD,
        "<h1>Comparison</h1>",
        _table(header, rows),
        f'<p class="faint">{escape(comparison.caption())}</p>',
    ]
    parts += ["<h2>Curves</h2>", _curves(comparison), "<h2>Answers</h2>"]
    for number, text in enumerate(comparison.texts):
        cells = [_answer(text.thinking, text.solution, finished=True)]
        cells += [
            _answer(a.thinking, a.solution, a.finished)
            for a in (variant.answers[number] for variant in comparison.variants)
        ]
        names = ["reference", *(escape(variant.name) for variant in comparison.variants)]
        parts += [f"<blockquote>{escape(text.problem)}</blockquote>", _table(names, [cells], "answers")]
    runs = [
        [escape(variant.name), "<br>".join(escape(str(run)) for run in variant.runs)] for variant in comparison.variants
    ]
    return "\n".join([*parts, "<h2>Runs</h2>", _table(["arm", "folders"], runs), "</html>\n"])


def _curves(comparison: Comparison) -> str:
    """SVG, with a line for each run and a colour for each arm."""
    import matplotlib  # which takes half a second
    from matplotlib.figure import Figure

    metrics = {run: lines for variant in comparison.variants for run, lines in variant.runs.items()}
    points = {(run, key): _points(lines, key) for run, lines in metrics.items() for key in _CURVES}
    keys = [key for key in _CURVES if key == "val_nll" or any(p.size for (_, k), p in points.items() if k == key)]
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "semdec", "text.parse_math": False}):
        figure, legend = Figure((11, 3.6 + 0.2 * len(comparison.variants)), layout="constrained"), {}
        for axes, key in zip(figure.subplots(1, len(keys), squeeze=False)[0], keys, strict=True):
            axes.set(title=_CURVES[key], xlabel="step", ylabel="nats")
            axes.grid(alpha=0.3)
            for colour, variant in enumerate(comparison.variants):
                for run in variant.runs:
                    marker = "." if key == "val_nll" else None
                    (legend[variant.name],) = axes.plot(
                        *points[run, key], color=f"C{colour}", marker=marker, linewidth=1
                    )
        figure.legend(list(legend.values()), list(legend), loc="outside lower left", frameon=False)
        svg = io.StringIO()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return "<svg" + svg.getvalue().partition("<svg")[2]


def _points(lines: list[dict[str, Any]], key: str) -> np.ndarray:
    """(2, P): steps and values, averaged over equal stretches."""
    points = np.array([(line["step"], line[key]) for line in lines if line.get(key) is not None])
    stretches = np.array_split(points, min(len(points), _MOST_POINTS)) if len(points) else []
    return np.array([stretch.mean(0) for stretch in stretches]).reshape(-1, 2).T


def _answer(thinking: str, solution: str, finished: bool) -> str:
    faint = f'<span class="faint">{escape(thinking)}</span>\n' if thinking else ""
    return faint + escape(solution) + ("" if finished else ' <span class="faint">[cut]</span>')


def _table(header: list[str], rows: list[list[str]], kind: str = "") -> str:
    """The cells are HTML."""
    lines = ["".join(f"<th>{cell}</th>" for cell in header), *("".join(f"<td>{c}</td>" for c in row) for row in rows)]
    return f'<div class="wide"><table class="{kind}">{"".join(f"<tr>{line}</tr>" for line in lines)}</table></div>'
