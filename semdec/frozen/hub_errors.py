"""What can go wrong while a pretrained model loads, as short errors."""

from collections.abc import Iterator
from contextlib import contextmanager

from semdec.errors import SemdecError, summary


def untrusted(name: str) -> SemdecError:
    return SemdecError(
        f"the encoder {name} comes with Python code of its own.",
        "Read that code, then pass --trust_remote_code (in Python, trust_remote_code=True) to run it.",
    )


@contextmanager
def explained(name: str, runs_remote_code: bool = False) -> Iterator[None]:
    """Keep transformers quiet but for its downloads, and turn its failures into short errors."""
    import transformers
    from huggingface_hub.utils import enable_progress_bars

    settings = transformers.utils.logging
    verbosity, bars = settings.get_verbosity(), settings.is_progress_bar_enabled()
    settings.set_verbosity_error()
    if bars:
        settings.disable_progress_bar()
        enable_progress_bars()  # the hub's, which went off with those of transformers
    try:
        yield
    except SemdecError:
        raise
    except Exception as error:  # a model's own code can raise anything
        if "trust_remote_code" in str(error) and not runs_remote_code:
            raise untrusted(name) from error
        remedy = "Check its name, the network and your hub login, or name a folder with safetensors weights."
        if "tiktoken` file" in str(error) or "sentencepiece" in str(error).lower():  # transformers tries both
            cause = f"cannot read the tokenizer of {name}, which is in a .model file."
            raise SemdecError(cause, "Run `pip install sentencepiece protobuf`.") from error
        if "safetensors" in str(error) and isinstance(error, OSError):
            remedy = (
                "semdec unpickles nothing. If you trust its .bin file, convert it: load the model and its tokenizer\n"
                "with transformers, and call `save_pretrained` of both on a new folder."
            )
        elif isinstance(error, ImportError) and not runs_remote_code:
            remedy = "Install the package that it needs."
        elif runs_remote_code and not isinstance(error, OSError) and not transformers.__version__.startswith("4."):
            remedy = (
                "Its code may need transformers 4. Install semdec's extra [semantic-lite], or 'transformers==4.57.*'."
            )
        raise SemdecError(f"cannot load the encoder {name}: {summary(error)}.", remedy) from error
    finally:
        settings.set_verbosity(verbosity)
        if bars:
            settings.enable_progress_bar()
