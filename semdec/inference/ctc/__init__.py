"""The joint search, with which a model that has a CTC head answers. Start at `recognizer.py`, and then `search.py`."""
