"""This package turns a step number into that step's micro-batches on a device."""
