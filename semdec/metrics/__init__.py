"""Scores of texts against references, and their confidence intervals."""
