"""The HTML report of `semdec compare` is a single page that needs no other file and runs no script."""

from html import escape

from semdec.reports.comparison_table import Comparison
from semdec.reports.plots import plot_curves, plot_scores
from semdec.reports.variants import Variant

PAGE_PREFIX = "<!doctype html><!-- semdec compare -->"
"""The first line of the page. An existing file is overwritten only if it starts with this line."""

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
    """Return the HTML of the page: the comparison table, its plots, example answers and the run folders."""
    header, *body = ([escape(cell) for cell in line] for line in comparison.table())
    parts = [
        PAGE_PREFIX,
        _HEAD,
        "<h1>Comparison</h1>",
        _html_table(header, body),
        f'<p class="faint">{escape(comparison.caption())}</p>',
        "<h2>Scores</h2>",
        plot_scores(comparison),
        "<h2>Curves</h2>",
        plot_curves(comparison.variants),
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
