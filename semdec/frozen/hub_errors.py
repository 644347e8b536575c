"""Short errors for the ways in which loading a pretrained model can fail."""

from collections.abc import Iterator
from contextlib import contextmanager

from semdec.errors import SemdecError, first_line


def untrusted_code_error(name: str) -> SemdecError:
    """Return the error for a model with remote code that the user has not allowed to run."""
    return SemdecError(
        f"the encoder {name} comes with Python code of its own.",
        "Read that code, then pass --trust_remote_code (in Python, trust_remote_code=True) to run it.",
    )


@contextmanager
def explain_loading_errors(name: str, runs_remote_code: bool = False) -> Iterator[None]:
    """Silence transformers except for download progress, and turn its failures into short errors."""
    from huggingface_hub.utils import enable_progress_bars
    from transformers.utils import logging as hf_logging

    verbosity = hf_logging.get_verbosity()
    had_progress_bars = hf_logging.is_progress_bar_enabled()
    hf_logging.set_verbosity_error()
    if had_progress_bars:
        hf_logging.disable_progress_bar()
        enable_progress_bars()  # disabling the bars of transformers also disabled the hub's
    try:
        yield
    except SemdecError:
        raise
    except Exception as error:  # remote code can raise anything
        raise _loading_error(name, error, runs_remote_code) from error
    finally:
        hf_logging.set_verbosity(verbosity)
        if had_progress_bars:
            hf_logging.enable_progress_bar()


def _loading_error(name: str, error: Exception, runs_remote_code: bool) -> SemdecError:
    import transformers

    message = str(error)
    if "trust_remote_code" in message and not runs_remote_code:
        return untrusted_code_error(name)
    if "tiktoken` file" in message or "sentencepiece" in message.lower():  # transformers tries both readers
        cause = f"cannot read the tokenizer of {name}, which is in a .model file."
        return SemdecError(cause, "Run `pip install sentencepiece protobuf`.")
    if "safetensors" in message and isinstance(error, OSError):
        remedy = (
            "semdec unpickles nothing. If you trust its .bin file, convert it: load the model and its tokenizer\n"
            "with transformers, and call `save_pretrained` of both on a new folder."
        )
    elif isinstance(error, ImportError) and not runs_remote_code:
        remedy = "Install the package that it needs."
    elif runs_remote_code and not isinstance(error, OSError) and not transformers.__version__.startswith("4."):
        remedy = "Its code may need transformers 4. Install semdec's extra [semantic-lite], or 'transformers==4.57.*'."
    else:
        remedy = "Check its name, the network and your hub login, or name a folder with safetensors weights."
    return SemdecError(f"cannot load the encoder {name}: {first_line(error)}.", remedy)
