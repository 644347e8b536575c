"""The backbone for a sentence-transformers model. That library tokenizes the problems and computes Data A."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor

from semdec.frozen.backbone import accepts_argument
from semdec.frozen.text_backbone import TextBackbone
from semdec.frozen.tokens import Tokenized
from semdec.shards.samples import ID_DTYPE

_PROBE_TEXTS = "a", "    Two  Dogs\n\n\tRUN, 1,250.", "Äpfel 狗 🐔"
_TOKENIZER_LOCK = threading.Lock()  # the length limit is an attribute of the model, which threads may share


class SentenceBackbone(TextBackbone):
    """A frozen `SentenceTransformer`.

    Data A is the normalized result of `SentenceTransformer.encode`. Data B comes from the transformer inside it.
    """

    def __init__(self, sentence_model: Any, prefix: str | None) -> None:
        """A `prefix` of None selects the model's default prompt, if it has one."""
        transformer = sentence_model[0].auto_model
        super().__init__(transformer)
        self._trunk = transformer  # the base class would hook only the encoder of a model such as T5
        self._forward_options = {
            name: value for name, value in self._forward_options.items() if accepts_argument(transformer, name)
        }
        self._sentence_model = sentence_model.requires_grad_(False).eval()
        self.pooling = "sentence-transformers"
        default_prompt = sentence_model.prompts.get(sentence_model.default_prompt_name, "")
        self.prefix: str = default_prompt if prefix is None else prefix
        self.max_tokens: int | None = sentence_model.max_seq_length

        example = sentence_model.preprocess(["a"], prompt=self.prefix)
        self._constant_inputs = {key: example[key] for key in ("modality", "prompt_length") if key in example}
        self._fast_tokenizer = self._equivalent_fast_tokenizer()

    def tokenize(self, problems: Sequence[str], limit: int) -> list[Tokenized]:
        """Return the token ids that sentence-transformers would give, with the prefix, cut to `limit`."""
        if not self._fast_tokenizer:
            return self._tokenize_with_library(problems, limit)
        encodings = self._fast_tokenizer.encode_batch_fast([self.prefix + problem for problem in problems])
        results = [Tokenized(np.array(encoding.ids, ID_DTYPE), is_cut=False) for encoding in encodings]
        too_long = [index for index, encoding in enumerate(encodings) if len(encoding) > limit]
        truncated = self._tokenize_with_library([problems[index] for index in too_long], limit)
        for index, result in zip(too_long, truncated, strict=True):
            results[index] = result
        return results

    def _equivalent_fast_tokenizer(self) -> Tokenizer | None:
        """Return the underlying Rust tokenizer, if it gives the same ids as the library on some probe texts.

        Calling it directly is much faster, because the library spends most of its time making padded tensors.
        """
        library_tokenizer = self._sentence_model.tokenizer
        backend = getattr(library_tokenizer, "backend_tokenizer", None)
        if not backend:
            return None
        tokenizer = Tokenizer.from_str(backend.to_str())
        tokenizer.no_padding()
        tokenizer.no_truncation()
        probes = [*_PROBE_TEXTS, " a ".join(library_tokenizer.all_special_tokens[:4]) or "a"]
        expected = [ids.tolist() for ids in self._library_ids(probes, limit=256)]
        actual = [encoding.ids for encoding in tokenizer.encode_batch_fast([self.prefix + text for text in probes])]
        return tokenizer if actual == expected else None

    def _tokenize_with_library(self, problems: Sequence[str], limit: int) -> list[Tokenized]:
        all_ids = self._library_ids(problems, limit)
        # The library does not report a cut. A problem at the limit was cut if a higher limit makes it longer.
        at_limit = [index for index, ids in enumerate(all_ids) if len(ids) >= limit]
        retried = self._library_ids([problems[index] for index in at_limit], limit + 1)
        cut = {index for index, ids in zip(at_limit, retried, strict=True) if len(ids) > limit}
        return [Tokenized(ids, is_cut=index in cut) for index, ids in enumerate(all_ids)]

    def _library_ids(self, problems: Sequence[str], limit: int) -> list[np.ndarray]:
        if not problems:
            return []
        with _TOKENIZER_LOCK:
            self._sentence_model.max_seq_length = limit
            batch = self._sentence_model.preprocess(list(problems), prompt=self.prefix)
        masks = batch["attention_mask"].bool().numpy()
        return [ids[mask].astype(ID_DTYPE) for ids, mask in zip(batch["input_ids"].numpy(), masks, strict=True)]

    def _forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, Any]:
        # The library calls the transformer's `forward` directly, which skips hooks. So the method is replaced.
        trunk_outputs = []
        original_forward = self._trunk.forward

        def recording_forward(**kwargs: Any) -> Any:
            trunk_outputs.append(original_forward(**kwargs | self._forward_options))
            return trunk_outputs[0]

        self._trunk.forward = recording_forward
        try:
            embeddings = self._sentence_model(inputs | self._constant_inputs)["sentence_embedding"]
        finally:
            del self._trunk.forward
        embeddings = embeddings[:, : self._sentence_model.truncate_dim]
        return F.normalize(embeddings.float(), dim=-1), trunk_outputs[0]

    def _data_a(self, model_output: Any, last_hidden: Tensor, mask: Tensor) -> Tensor:
        return model_output
