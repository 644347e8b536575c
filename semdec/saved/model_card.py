"""A model folder's README.md, with the front matter that the Hugging Face hub reads."""

import textwrap
from dataclasses import asdict

import yaml

from semdec.saved.checkpoint import Validation
from semdec.settings.run import Config
from semdec.settings.schema import stored
from semdec.shards.manifest import NOUNS, EncoderInfo

_FROM_ENCODER = "It writes answers from the features of a frozen encoder of {}."
_EXAMPLES = {"text": "A problem", "audio": "clip.wav", "image": "photo.jpg"}
_TASKS = {
    "precomputed": "text-generation",
    "text": "text-generation",
    "audio": "automatic-speech-recognition",
    "image": "image-to-text",
}
_FROM_FEATURES = "It writes text from features that were made elsewhere. Their widths are below."
_CARD = """\
---
{front_matter}---

# A semdec decoder

{purpose}

```python
import semdec

print(semdec.load("path/to/this/folder").{call}[0])
```

If the encoder has Python code of its own, read that code and pass `trust_remote_code=True`.

## Scores

{scores}

## Encoder and data

{origin}
## Settings

{settings}"""


def model_card(config: Config, encoder: EncoderInfo, fingerprint: str, step: int, validation: Validation | None) -> str:
    base = encoder.name or encoder.vocabulary_name
    hub = {} if base.startswith("./") else {"base_model": base}
    origin = {key: value for key, value in stored(encoder).items() if key not in ("name", "shape") and value != ""}
    origin = (
        {**encoder.precomputed_widths, **origin}
        if encoder.kind == "precomputed"
        else {"encoder": encoder.name, **origin}
    )
    purpose, call = _FROM_ENCODER.format(NOUNS[encoder.kind]), f'generate("{_EXAMPLES.get(encoder.kind)}")'
    if encoder.kind == "precomputed":
        purpose, call = _FROM_FEATURES, "decode(a, b)" if config.model.uses_b else "decode(a)"
    sections = ("train", "model", "y_encoder") if config.aligns else ("train", "model")
    return _CARD.format(
        front_matter=yaml.safe_dump({"library_name": "semdec", "pipeline_tag": _TASKS[encoder.kind], **hub}),
        purpose=purpose,
        call=call,
        scores=_scores(validation, step),
        origin=_block(origin | {"data_fingerprint": fingerprint}),
        settings=_block({name: asdict(getattr(config, name)) for name in sections}),
    )


def _scores(validation: Validation | None, step: int) -> str:
    weights = f"These are the weights of step {step:,}."
    if not validation:
        return f"{weights} The run has not been validated."
    losses = {"The right problem": validation.nll, "Another problem's features": validation.nll_shuffled}
    return "\n".join(
        [
            f"{weights} At step {validation.step:,}, on {validation.samples:,} validation samples:\n",
            "| Given | Nats per token |\n|---|---|",
            *(f"| {given} | {nll:.4f} |" for given, nll in losses.items() if nll is not None),
        ]
    )


def _block(values: dict) -> str:
    """Indented code, which unlike a fenced block no value can break out of."""
    return textwrap.indent(yaml.safe_dump(values, sort_keys=False), "    ")
