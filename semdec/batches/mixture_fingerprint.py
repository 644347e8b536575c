"""This module parses the fingerprint of a run's data, which covers the `--data` shard set and each `--mix` set."""

from typing import NamedTuple

_PREFIX_LENGTH = 16


class MixtureFingerprint(NamedTuple):
    """A `MixtureFingerprint` is the parsed form of a string such as `MAIN+PREFIX+PREFIX=0.25`."""

    main: str
    """The full fingerprint of the `--data` set."""
    mixed: list[str]
    """For each `--mix` set, a prefix of its fingerprint, followed by `=WEIGHT` if the user gave a mixture weight."""

    @staticmethod
    def parse(fingerprint: str) -> "MixtureFingerprint":
        main, *mixed = fingerprint.split("+")
        return MixtureFingerprint(main, mixed)

    def prefixes(self) -> list[str]:
        """Return a prefix of each distinct shard set's fingerprint, starting with the `--data` set."""
        return list(dict.fromkeys(part[:_PREFIX_LENGTH] for part in [self.main, *self.mixed]))
