"""The shard format, the batch plan, the loader and the frozen encoder."""
