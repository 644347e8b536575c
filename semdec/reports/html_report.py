"""The HTML report of `semdec compare` is a single page that needs no other file and runs no script."""

import io
from html import escape

import numpy as np

from semdec.reports.comparison_table import Comparison
from semdec.reports.variants import TrainingLog, Variant

PAGE_PREFIX = "<!doctype html><!-- semdec compare -->"
"""The first line of the page. An existing file is overwritten only if it starts with this line."""

# The title of the plot for each key of the training log.
_CURVES = {
    "ce": "Training loss per token",
    "ce_sampled": "Sampled training loss per token",
    "val_nll": "Validation loss per token",
    "infonce": "Training InfoNCE",
}
_MAX_POINTS_PER_CURVE = 50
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


def render_page(comparison: Comparison) -> str:
    """Return the HTML of the page: the comparison table, the training curves, example answers and the run folders."""
    header, *body = ([escape(cell) for cell in line] for line in comparison.table())
    parts = [
        PAGE_PREFIX,
        _HEAD,
        "<h1>Comparison</h1>",
        _html_table(header, body),
        f'<p class="faint">{escape(comparison.caption())}</p>',
        "<h2>Curves</h2>",
        _plot_curves(comparison.variants),
        "<h2>Answers</h2>",
        *_example_sections(comparison),
        "<h2>Runs</h2>",
        _run_folders_table(comparison.variants),
        "</html>\n",
    ]
    return "\n".join(parts)


def _example_sections(comparison: Comparison) -> list[str]:
    """Return each example problem, followed by a table of its reference and every variant's answer."""
    header = ["reference", *(escape(variant.name) for variant in comparison.variants)]
    sections = []
    for i, example in enumerate(comparison.examples):
        cells = [_answer_cell(example.thinking, example.solution, finished=True)]
        for variant in comparison.variants:
            answer = variant.example_answers[i]
            cells.append(_answer_cell(answer.thinking, answer.solution, answer.finished))
        sections.append(f"<blockquote>{escape(example.problem)}</blockquote>")
        sections.append(_html_table(header, [cells], css_class="answers"))
    return sections


def _answer_cell(thinking: str, solution: str, finished: bool) -> str:
    html = escape(solution)
    if thinking:
        html = f'<span class="faint">{escape(thinking)}</span>\n{html}'
    if not finished:
        html += ' <span class="faint">[cut]</span>'
    return html


def _run_folders_table(variants: list[Variant]) -> str:
    body = []
    for variant in variants:
        folders = "<br>".join(escape(str(run)) for run in variant.training_logs)
        body.append([escape(variant.name), folders])
    return _html_table(["arm", "folders"], body)


def _html_table(header: list[str], body: list[list[str]], css_class: str = "") -> str:
    """Return an HTML table. The cells must already be escaped."""
    lines = ["".join(f"<th>{cell}</th>" for cell in header)]
    lines += ["".join(f"<td>{cell}</td>" for cell in cells) for cells in body]
    content = "".join(f"<tr>{line}</tr>" for line in lines)
    return f'<div class="wide"><table class="{css_class}">{content}</table></div>'


def _plot_curves(variants: list[Variant]) -> str:
    """Plot the training curves as inline SVG, with one line per run and one colour per variant."""
    # matplotlib takes half a second to import, and only this function needs it.
    import matplotlib
    from matplotlib.figure import Figure

    log_lines = [
        line for variant in variants for training_log in variant.training_logs.values() for line in training_log
    ]
    keys = [key for key in _CURVES if key == "val_nll" or any(line.get(key) is not None for line in log_lines)]

    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "semdec", "text.parse_math": False}):
        figure = Figure(figsize=(11, 3.6 + 0.2 * len(variants)), layout="constrained")
        legend_handles = {}
        for axes, key in zip(figure.subplots(1, len(keys), squeeze=False)[0], keys, strict=True):
            axes.set(title=_CURVES[key], xlabel="step", ylabel="nats")
            axes.grid(alpha=0.3)
            marker = "." if key == "val_nll" else None
            for i, variant in enumerate(variants):
                for training_log in variant.training_logs.values():
                    steps, values = _smoothed_curve(training_log, key)
                    (handle,) = axes.plot(steps, values, color=f"C{i}", marker=marker, linewidth=1)
                    legend_handles[variant.name] = handle
        figure.legend(list(legend_handles.values()), list(legend_handles), loc="outside lower left", frameon=False)
        svg = io.StringIO()
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None, "Format": None, "Type": None})

    document = svg.getvalue()
    return document[document.index("<svg") :]  # Inline SVG must not have an XML declaration.


def _smoothed_curve(training_log: TrainingLog, key: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the steps and values of one logged quantity, averaged over windows of equal length."""
    points = np.array([(line["step"], line[key]) for line in training_log if line.get(key) is not None])
    if not len(points):
        return np.empty(0), np.empty(0)
    windows = np.array_split(points, min(len(points), _MAX_POINTS_PER_CURVE))
    steps, values = np.array([window.mean(0) for window in windows]).T
    return steps, values
