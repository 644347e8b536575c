"""The plots of `semdec compare`, as SVG that can stand inside a page."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from semdec.reports.comparison_table import COLUMNS, Comparison
from semdec.reports.variants import TrainingLog, Variant

# The title of the plot for each key of the training log.
_CURVES = {
    "ce": "Training loss per token",
    "ce_sampled": "Sampled training loss per token",
    "val_nll": "Validation loss per token",
    "ctc": "Training CTC loss per token",
    "val_cer": "Validation CER of CTC alone",
    "infonce": "Training InfoNCE",
}
_MAX_POINTS_PER_CURVE = 50
_FIGURE_CHARACTERS = 110  # about how many fit side by side. Labels that need more are slanted


def plot_scores(comparison: Comparison) -> str:
    """Plot the variants side by side: the two main text metrics with their intervals, and the loss."""
    results = comparison.as_dicts()
    keys = [*list(comparison.variants[0].text_scores)[:2], "nll" if "nll" in results[0] else "bits_per_byte"]
    setting, labels = _axis_labels([variant.name for variant in comparison.variants])
    is_crowded = max(map(len, labels)) * len(labels) * len(keys) > _FIGURE_CHARACTERS

    with _new_figure(height=3.4) as figure:
        for axes, key in zip(figure.subplots(1, len(keys), squeeze=False)[0], keys, strict=True):
            axes.set(title=COLUMNS[key].label, xlabel=setting, xlim=(-0.5, len(results) - 0.5))
            axes.set_xticks(range(len(results)), labels, **{"rotation": 45, "ha": "right"} if is_crowded else {})
            axes.grid(alpha=0.3)
            if COLUMNS[key].format_spec.endswith("%"):
                axes.yaxis.set_major_formatter(lambda value, _: f"{100 * value:g}%")
            axes.plot([result[key] for result in results], "o")
            for position, result in enumerate(results):
                if key in result["intervals"]:
                    axes.vlines(position, *result["intervals"][key])
        return _as_svg(figure)


def plot_curves(variants: list[Variant]) -> str:
    """Plot the training curves, with one line per run and one colour per variant."""
    log_lines = [
        line for variant in variants for training_log in variant.training_logs.values() for line in training_log
    ]
    keys = [key for key in _CURVES if key == "val_nll" or any(line.get(key) is not None for line in log_lines)]

    with _new_figure(height=3.6 + 0.2 * len(variants)) as figure:
        legend_handles = {}
        for axes, key in zip(figure.subplots(1, len(keys), squeeze=False)[0], keys, strict=True):
            axes.set(title=_CURVES[key], xlabel="step", ylabel="errors per character" if key == "val_cer" else "nats")
            axes.grid(alpha=0.3)
            marker = "." if key.startswith("val_") else None
            for i, variant in enumerate(variants):
                for training_log in variant.training_logs.values():
                    steps, values = _smoothed_curve(training_log, key)
                    (handle,) = axes.plot(steps, values, color=f"C{i}", marker=marker, linewidth=1)
                    legend_handles[variant.name] = handle
        figure.legend(list(legend_handles.values()), list(legend_handles), loc="outside lower left", frameon=False)
        return _as_svg(figure)


def _axis_labels(names: list[str]) -> tuple[str, list[str]]:
    """If the variants differ in one setting, as "layer=4" and "layer=8" do, return that setting and its values."""
    settings = {name.partition("=")[0] for name in names}
    if len(settings) == 1 and all(name.count("=") == 1 for name in names):
        return settings.pop(), [name.partition("=")[2] for name in names]
    return "", names


@contextmanager
def _new_figure(height: float) -> Iterator[Any]:
    # matplotlib takes half a second to import, and only the plots need it.
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "semdec", "text.parse_math": False}):
        yield Figure(figsize=(11, height), layout="constrained")


def _as_svg(figure: Any) -> str:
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
