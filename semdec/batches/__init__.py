"""The way from a step's number to its micro-batches on a device."""
