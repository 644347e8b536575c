"""The shard format, the frozen encoder, and the way from a step's number to its micro-batches on the device."""
