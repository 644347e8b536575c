"""This package reads a user's data into `Row`s, for a build and for `semdec generate --file`.

`data_sources.py` finds the inputs and their readers, with `media_corpus.py` for recordings and pictures. A reader
yields records, which are dicts with the input's column names as keys. `column_detection.py` decides which columns to
use, and `rows.py` converts each record to a `Row`.
"""
