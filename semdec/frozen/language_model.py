"""A frozen causal language model, which `--lm` adds to the joint search."""

import inspect
from typing import Any

import torch
from torch import Tensor

from semdec.errors import SemdecError, first_line
from semdec.frozen.hub import Pretrained
from semdec.frozen.pretrained_vocabulary import load_tokenizer
from semdec.frozen.token_bytes import bytes_of_tokens
from semdec.frozen.vocabulary import special_ids

_SENTENCE_ENDS = b"\n", b".", b"?", b"!"


class LanguageModel:
    """A `LanguageModel` is a transformers model that runs one token at a time, on keys and values that it is given."""

    def __init__(self, name: str, trust_remote_code: bool, device: torch.device, dtype: torch.dtype) -> None:
        """Load a hub model or a folder, and refuse it unless it is a complete causal transformer."""
        from transformers import AutoConfig, AutoModelForCausalLM
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

        def not_causal(reason: str) -> SemdecError:
            return SemdecError(
                f"--lm {name} is no causal language model: {reason}.", "Pass one such as distilbert/distilgpt2."
            )

        pretrained = Pretrained.latest(name, trust_remote_code)
        config = pretrained.load(AutoConfig)
        is_known = config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or hasattr(config, "auto_map")
        if config.is_encoder_decoder or not is_known:
            raise not_causal(f"it is a {config.model_type} model")
        model, loading_info = pretrained.load(
            AutoModelForCausalLM, dtype=dtype, use_safetensors=True, output_loading_info=True
        )
        if missing := loading_info["missing_keys"]:
            raise not_causal(f"it has no weights for {min(missing)}")
        self._model = model.to(device).eval().requires_grad_(False)
        self._cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        """What the model calls its keys and values, which transformers 5 has renamed."""
        self._max_positions = getattr(config, "max_position_embeddings", None)

        tokenizer = load_tokenizer(pretrained)
        vocab_size = len(model.get_input_embeddings().weight)
        self.bos_id, eos_id = special_ids(tokenizer, vocab_size)
        self.token_bytes = bytes_of_tokens(tokenizer.backend_tokenizer)[:vocab_size]
        for token_id in set(tokenizer.all_special_ids) & set(range(len(self.token_bytes))):
            self.token_bytes[token_id] = b""
        self.end_ids = [eos_id, *(i for i, text in enumerate(self.token_bytes) if text in _SENTENCE_ENDS)]
        """The tokens that tell that a text is complete. A language model expects its EOS only after a document."""

        try:
            output = self._model(torch.tensor([[self.bos_id]], device=device), use_cache=True)
            self.empty_slot = torch.zeros_like(_newest_keys_and_values(output[self._cache_name])[0])
            """Zeros in the shape of one token's keys and values, (2 * layers, heads, D)."""
        except (AttributeError, KeyError, TypeError, RuntimeError) as error:
            raise not_causal(f"it keeps no keys and values of one shape ({first_line(error)})") from error

    def step(self, tokens: Tensor, past: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits (M, V) after `tokens` (M,), and those tokens' keys and values.

        `past` (M, 2 * layers, heads, T, D) is padded on the left. `mask` (M, T + 1) also covers the new tokens.
        """
        from transformers import DynamicCache

        cache = DynamicCache()
        for layer in range(past.shape[1] // 2):
            cache.update(past[:, 2 * layer], past[:, 2 * layer + 1], layer)
        positions = mask.sum(1, keepdim=True).clamp(min=1, max=self._max_positions) - 1
        inputs = {"attention_mask": mask.long(), "position_ids": positions, self._cache_name: cache}
        output = self._model(tokens[:, None], **inputs, use_cache=True)
        return output.logits[:, 0], _newest_keys_and_values(cache)


def _newest_keys_and_values(cache: Any) -> Tensor:
    return torch.stack([x[:, :, -1] for layer in cache.layers for x in (layer.keys, layer.values)], 1)
