"""Every setting is a field of a frozen dataclass. This package declares them, and reads them from flags and files."""
