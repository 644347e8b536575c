"""`semdec.build`: the command as a function."""

from pathlib import Path
from typing import Any

from data_prep.cli import run_build
from semdec.api import as_a_call, as_arguments
from semdec.console import Parser


def build(*sources: str | Path, **flags: Any) -> dict[str, Any] | None:
    """`semdec-prep build`. The columns' flags are a dict: `build("rows.csv", columns={"problem": "question"})`.

    Returns what `semdec-prep inspect --json` prints but its sample, or None if other workers have parts left.
    """
    with as_a_call():
        return run_build(Parser(prog="semdec-prep build"), as_arguments(flags, *sources))[0]
