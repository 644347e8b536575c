"""The one kind of error that users see without a traceback."""

import errno
import shlex
from collections.abc import Iterator
from contextlib import contextmanager

DIVERGED = "Try its checkpoint with the lowest validation loss (--best), or train again with a lower --train.lr."
SMALLER_BATCH = "Pass a lower --batch_size (in Python, batch_size), fewer beams, or shorter problems."
START_ANEW = "What was saved before is untouched. Start a new run with a lower --train.lr."


class SemdecError(Exception):
    """A fault that the user can fix: what was found, and on a second line what to do about it."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause}\n{remedy}".strip())


@contextmanager
def machine_errors_explained() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = "Free some space" if full else "Check the path and its permissions"
        raise SemdecError(f"{error}.", f"{remedy}, then run the same command again.") from error
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        remedy = "Pass a smaller batch, or smaller sizes."
        raise SemdecError(f"the machine ran out of memory: {summary(error)}.", remedy) from error


@contextmanager
def out_of_memory_explained(remedy: str) -> Iterator[None]:
    """It also replaces what code inside has made of such an error, since the caller knows the better remedy."""
    try:
        yield
    except (MemoryError, RuntimeError, SemdecError) as error:
        cause = error.__cause__ if isinstance(error, SemdecError) else error
        if not is_out_of_memory(cause):
            raise
        raise SemdecError(
            f"{'the GPU' if 'CUDA' in str(cause) else 'the machine'} ran out of memory.", remedy
        ) from None


def is_out_of_memory(error: BaseException | None) -> bool:
    """torch says so in a RuntimeError: one way for a GPU, and another for a CPU."""
    words = "out of memory", "allocate memory"
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and any(x in str(error) for x in words))


def diverged(step: int) -> SemdecError:
    return SemdecError(f"the run has diverged: after step {step}, its loss is not finite.", START_ANEW)


def summary(error: BaseException) -> str:
    """The first line of another library's error, to quote in one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def quoted(path: object) -> str:
    """For a command that a message suggests."""
    return shlex.quote(str(path))


def counted(count: int, noun: str) -> str:
    """For a message: "1 step", or "2,000 steps"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def check_text(text: str, where: str) -> None:
    """Refuse a lone surrogate, which is also what Python makes of an argument that is not UTF-8."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise SemdecError(f"{where} holds {half}, which is half of a character.", "Write it in UTF-8.") from None


def check_format(found: object, supported: int, what: object) -> None:
    """Refuse stored data of a format version that this release cannot read. It reads all up to `supported`."""
    if found not in range(1, supported + 1):
        raise SemdecError(
            f"{what} has format version {found}, and this semdec reads up to {supported}.", "Upgrade semdec."
        )
