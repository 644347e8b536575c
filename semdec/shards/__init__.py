"""The shard format: WebDataset tars, each with an index for random access, and a manifest."""
