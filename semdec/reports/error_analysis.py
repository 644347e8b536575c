"""What went wrong in a model's transcripts or labels: the kinds of error, the commonest ones, and the worst rows."""

from collections import Counter
from typing import Any

from rapidfuzz.distance import Levenshtein

from semdec.metrics.text_metrics import compared_units
from semdec.terminal import format_table

_NUM_CONFUSIONS = 10
_NUM_WORST_ROWS = 5
_MAX_SHOWN_CHARACTERS = 200
_KINDS = {"replace": "substitutions", "delete": "deletions", "insert": "insertions"}


def analyse_errors(metric: str, problems: list[str], answers: list[str], references: list[list[str]]) -> dict[str, Any]:
    """Break an error rate down, as `eval --json` prints it under "errors". Each answer has its closest reference."""
    kinds = dict.fromkeys(_KINDS.values(), 0)
    confusions: Counter[tuple[str, str]] = Counter()
    rows = []
    for problem, answer, candidates in zip(problems, answers, references, strict=True):
        edits, reference = min(
            ((_list_edits(metric, answer, reference), reference) for reference in candidates),
            key=lambda pair: len(pair[0]) / max(1, len(compared_units(metric, answer, pair[1])[1])),
        )
        for kind, expected, written in edits:
            kinds[kind] += 1
            confusions[expected, written] += 1
        if edits:
            rows.append({"problem": problem, "errors": len(edits), "reference": reference, "answer": answer})
    return {
        "metric": metric,
        **kinds,
        "confusions": [
            {"reference": expected, "answer": written, "count": count}
            for (expected, written), count in confusions.most_common(_NUM_CONFUSIONS)
        ],
        "worst": sorted(rows, key=lambda row: row["errors"], reverse=True)[:_NUM_WORST_ROWS],  # type: ignore[arg-type,return-value]
    }


def render_errors(errors: dict[str, Any]) -> list[str]:
    """Format the result of `analyse_errors` as lines for the terminal."""
    if not errors["worst"]:
        return []
    unit = "characters" if errors["metric"].startswith("cer") else "words"
    lines = [f"Errors in {unit}: " + ", ".join(f"{errors[kind]:,} {kind}" for kind in _KINDS.values())]
    table = [["times", "reference", "answer"]]
    table += [
        [f"{item['count']:,}", _quote(item["reference"]), _quote(item["answer"])] for item in errors["confusions"]
    ]
    lines += [f"  {line}" for line in format_table(table)]
    lines.append("The rows with the most errors:")
    for row in errors["worst"]:
        lines.append(f"  {row['errors']:,} in {_quote(row['problem'])}")
        lines += [f"    {side:<11}{_quote(row[side])}" for side in ("reference", "answer")]
    return lines


def _list_edits(metric: str, answer: str, reference: str) -> list[tuple[str, str, str]]:
    """Return the kind of each edit, with the reference's unit and the answer's. A missing one is ""."""
    written, expected = compared_units(metric, answer, reference)
    return [
        (
            _KINDS[edit.tag],
            "" if edit.tag == "insert" else expected[edit.src_pos],
            "" if edit.tag == "delete" else written[edit.dest_pos],
        )
        for edit in Levenshtein.editops(expected, written)
    ]


def _quote(text: str) -> str:
    """Quote the start of a text. `repr` keeps escape codes in the data from the terminal."""
    return repr(text[:_MAX_SHOWN_CHARACTERS]) + ("…" if len(text) > _MAX_SHOWN_CHARACTERS else "")
