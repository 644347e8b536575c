"""This module renders a model folder's README.md, with the front matter that the Hugging Face hub reads."""

import textwrap
from dataclasses import asdict

import yaml

from semdec.metrics.text_metrics import format_scores
from semdec.saved.checkpoint import ValidationResult
from semdec.settings.run import Config
from semdec.settings.schema import to_record
from semdec.shards.manifest import NOUNS, EncoderInfo

_PURPOSE_WITH_ENCODER = "It writes answers from the features of a frozen encoder of {}."
_PURPOSE_WITH_PRECOMPUTED_FEATURES = "It writes text from features that were made elsewhere. Their widths are below."
_EXAMPLE_PROBLEMS = {"audio": "clip.wav", "image": "photo.jpg"}
_PIPELINE_TAGS = {"audio": "automatic-speech-recognition", "image": "image-to-text"}
_TEMPLATE = """\
---
{front_matter}---

# A semdec decoder

{purpose}

```python
import semdec

print(semdec.load("path/to/this/folder").{example_call}[0])
```

If the encoder has Python code of its own, read that code and pass `trust_remote_code=True`.

## Scores

{scores}

## Encoder and data

{encoder_and_data}
## Settings

{settings}"""


def model_card(
    config: Config, encoder: EncoderInfo, fingerprint: str, step: int, validation: ValidationResult | None
) -> str:
    """Return the Markdown text of a model's card."""
    if encoder.kind == "precomputed":
        purpose = _PURPOSE_WITH_PRECOMPUTED_FEATURES
        example_call = "decode(a, b)" if config.model.uses_b else "decode(a)"
        encoder_facts: dict[str, object] = dict(encoder.precomputed_widths)
    else:
        purpose = _PURPOSE_WITH_ENCODER.format(NOUNS[encoder.kind])
        problem = _EXAMPLE_PROBLEMS.get(encoder.kind, "A problem")
        example_call = f'generate("{problem}")'
        encoder_facts = {"encoder": encoder.name}
    for key, value in to_record(encoder).items():
        if key not in ("name", "shape") and value != "":
            encoder_facts[key] = value

    settings = {"train": asdict(config.train), "model": asdict(config.model)}
    if config.has_aligner:
        settings["y_encoder"] = asdict(config.y_encoder)
    return _TEMPLATE.format(
        front_matter=_front_matter(encoder),
        purpose=purpose,
        example_call=example_call,
        scores=_scores_section(validation, step),
        encoder_and_data=_yaml_block(encoder_facts | {"data_fingerprint": fingerprint}),
        settings=_yaml_block(settings),
    )


def _front_matter(encoder: EncoderInfo) -> str:
    values = {"library_name": "semdec", "pipeline_tag": _PIPELINE_TAGS.get(encoder.kind, "text-generation")}
    base_model = encoder.name or encoder.vocabulary_name
    if not base_model.startswith("./"):  # A model from a local folder has no page on the hub.
        values["base_model"] = base_model
    return yaml.safe_dump(values)


def _scores_section(validation: ValidationResult | None, step: int) -> str:
    introduction = f"These are the weights of step {step:,}."
    if not validation:
        return f"{introduction} The run has not been validated."
    lines = [
        f"{introduction} At step {validation.step:,}, on {validation.samples:,} validation samples:",
        "",
        "| Given | Nats per token |",
        "|---|---|",
        f"| The right problem | {validation.nll:.4f} |",
    ]
    if validation.nll_shuffled is not None:
        lines.append(f"| Another problem's features | {validation.nll_shuffled:.4f} |")
    if validation.scores:
        lines += [
            "",
            f"Its answers have {format_scores(validation.scores)}, on some of those samples, with one reference each.",
        ]
    if validation.search:
        lines += ["", f"It answers with {validation.search}. The CTC head alone has {validation.greedy}."]
    return "\n".join(lines)


def _yaml_block(values: dict) -> str:
    """Render `values` as an indented code block. A fenced block could be closed early by a value with backticks."""
    return textwrap.indent(yaml.safe_dump(values, sort_keys=False), "    ")
