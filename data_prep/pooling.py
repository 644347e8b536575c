"""How a sentence-transformers model makes its own vector, so that Data A is that vector as nearly as can be."""

import logging

from semdec.config import Pooling
from semdec.data.hub import Pretrained

log = logging.getLogger("semdec")

# Data A is normalized, so dividing by the root of the length is the same as the mean.
_MODES: dict[str, Pooling] = {"cls": "cls", "mean": "mean", "mean_sqrt_len": "mean", "lasttoken": "last"}


def own_pooling(pretrained: Pretrained) -> Pooling | None:
    """None for any other model. Warns of what the model does beyond the pooling."""
    modules = {m["type"].rpartition(".")[2]: m["path"] for m in pretrained.settings("modules.json") or []}
    if "Pooling" not in modules:
        return None
    settings = pretrained.settings(f"{modules['Pooling']}/config.json") or {}
    named = settings.get("pooling_mode") or [key for key, on in settings.items() if key.startswith("pooling_") and on]
    keys = [named] if isinstance(named, str) else named
    modes = [key.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token") for key in keys]
    pooling = _MODES.get(modes[0]) if len(modes) == 1 else None

    prompts = (pretrained.settings("config_sentence_transformers.json") or {}).get("prompts") or {}
    left_out = [f"its pooling ({' and '.join(modes)}), for which the mean stands in"] * (not pooling)
    left_out += [f"its {name} module" for name in sorted(modules.keys() - {"Transformer", "Pooling", "Normalize"})]
    left_out += [f"its prompt {prompt!r}" for prompt in sorted(set(filter(None, prompts.values())))[:2]]
    if left_out:
        log.warning(f"Data A is not quite {pretrained.name}'s own vector. It leaves out {', '.join(left_out)}.")
    return pooling
