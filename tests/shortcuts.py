"""Shortcuts through work that nearly every command repeats, and that few tests look at.

They apply in pytest's process and in the forked ranks. A test that looks at this work asks for `no_shortcuts`.
"""

from unittest.mock import patch

from semdec.metrics import statistics
from semdec.reports import variants
from semdec.training import validation

SHORTCUTS = [
    # An untrained model generates up to the limit, which takes as long as the rest of a tiny run.
    patch.object(validation, "_MAX_EXAMPLE_TOKENS", 2),
    patch.object(variants, "_MAX_EXAMPLE_TOKENS", 2),
    patch.object(statistics, "_NUM_RESAMPLES", 40),
]


def start():
    for shortcut in SHORTCUTS:
        shortcut.start()


def stop():
    for shortcut in SHORTCUTS:
        shortcut.stop()
