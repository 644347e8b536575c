"""Defines `SemdecError`, which users see without a traceback, and helpers for wording its messages."""

import errno
import shlex
from collections.abc import Iterator
from contextlib import contextmanager

# Remedies that several errors give.
TRY_BEST_CHECKPOINT_REMEDY = (
    "Try its checkpoint with the lowest validation loss (--best), or train again with a lower --train.lr."
)
SMALLER_BATCH_REMEDY = "Pass a lower --batch_size (in Python, batch_size), fewer beams, or shorter problems."
NEW_RUN_REMEDY = "What was saved before is untouched. Start a new run with a lower --train.lr."


class SemdecError(Exception):
    """A `SemdecError` is a problem that the user can fix. Its message gives the cause, and then the remedy."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause}\n{remedy}".strip())


@contextmanager
def explain_system_errors() -> Iterator[None]:
    """Turn an `OSError` or an out-of-memory error in the block into a `SemdecError` with a remedy."""
    try:
        yield
    except BrokenPipeError:  # the command line exits silently on this
        raise
    except OSError as error:
        is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = "Free some space" if is_disk_full else "Check the path and its permissions"
        raise SemdecError(f"{error}.", f"{remedy}, then run the same command again.") from error
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        remedy = "Pass a smaller batch, or smaller sizes."
        raise SemdecError(f"the machine ran out of memory: {first_line(error)}.", remedy) from error


@contextmanager
def explain_out_of_memory(remedy: str) -> Iterator[None]:
    """Turn an out-of-memory error in the block into a `SemdecError` with this remedy.

    This also replaces a `SemdecError` that inner code raised from such an error, as the caller knows a better remedy.
    """
    try:
        yield
    except (MemoryError, RuntimeError, SemdecError) as error:
        cause = error.__cause__ if isinstance(error, SemdecError) else error
        if not is_out_of_memory(cause):
            raise
        device = "the GPU" if "CUDA" in str(cause) else "the machine"
        raise SemdecError(f"{device} ran out of memory.", remedy) from None


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether an error means that an allocation failed."""
    if isinstance(error, RuntimeError):  # torch uses the first wording for a GPU, and the second for a CPU
        return "out of memory" in str(error) or "allocate memory" in str(error)
    return isinstance(error, MemoryError)


def divergence_error(step: int) -> SemdecError:
    """Return the error for a run whose loss is no longer finite."""
    return SemdecError(f"the run has diverged: after step {step}, its loss is not finite.", NEW_RUN_REMEDY)


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message without its full stop, to quote in another message."""
    message = str(error).strip() or type(error).__name__
    return message.splitlines()[0].rstrip(".")


def shell_quote(path: object) -> str:
    """Quote a path for the shell, to use in a command that a message suggests."""
    return shlex.quote(str(path))


def pluralize(count: int, noun: str) -> str:
    """Return a count with its noun in the singular or plural, as in "1 step" or "2,000 steps"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def check_text(text: str, where: str) -> None:
    """Raise a `SemdecError` if the text has a lone surrogate. `where` names the text in the message.

    Python also decodes a command-line argument that is not UTF-8 to lone surrogates.
    """
    try:
        text.encode()
    except UnicodeEncodeError as error:
        surrogate = ascii(text[error.start])
        raise SemdecError(f"{where} holds {surrogate}, which is half of a character.", "Write it in UTF-8.") from None


def check_format(version: object, newest_supported: int, path: object) -> None:
    """Raise a `SemdecError` unless the format version of stored data is between 1 and `newest_supported`."""
    if version not in range(1, newest_supported + 1):
        raise SemdecError(
            f"{path} has format version {version}, and this semdec reads up to {newest_supported}.", "Upgrade semdec."
        )
