"""This package reads and writes shard sets: WebDataset tars, each with an index for random access, and a manifest."""
