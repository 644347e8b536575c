"""The command line parses, prints and sets the exit code. The work is done by functions that the Python API shares."""

from semdec.cli.commands import main

__all__ = ["main"]
