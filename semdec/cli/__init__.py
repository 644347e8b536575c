"""The command line: parsing, printing and exit codes. The work is done by functions that Python calls too."""

from semdec.cli.commands import main

__all__ = ["main"]
