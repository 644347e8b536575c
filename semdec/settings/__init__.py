"""Every setting, as a field of a frozen dataclass, and the ways from flags and files to those."""
