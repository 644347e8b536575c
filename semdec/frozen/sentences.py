"""An encoder that is a sentence-transformers model. That library tokenizes its problems and makes its Data A."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor

from semdec.frozen.backbone import takes
from semdec.frozen.text import TextBackbone
from semdec.frozen.tokens import Tokenized
from semdec.shards.samples import ID

_PROBES = "a", "    Two  Dogs\n\n\tRUN, 1,250.", "Äpfel 狗 🐔"
_TOKENIZING = threading.Lock()  # its limit is a setting of the model, which threads may share


class SentenceBackbone(TextBackbone):
    """Data A is the vector of `SentenceTransformer.encode`, normalized. Data B is that of the model inside."""

    def __init__(self, sentences: Any, prefix: str | None) -> None:
        """With no `prefix`, it has the model's default prompt, if there is one."""
        super().__init__(sentences[0].auto_model)
        self._backbone = sentences[0].auto_model  # whose encoder, in T5, is `model`
        self._options = {name: value for name, value in self._options.items() if takes(self._backbone, name)}
        self.pooling, self._sentences = "sentence-transformers", sentences.requires_grad_(False).eval()
        self.prefix: str = sentences.prompts.get(sentences.default_prompt_name, "") if prefix is None else prefix
        self.max_tokens: int | None = sentences.max_seq_length
        example = sentences.preprocess(["a"], prompt=self.prefix)
        self._constants = {key: example[key] for key in ("modality", "prompt_length") if key in example}
        self._direct = self._direct_tokenizer()

    def sources(self, problems: Sequence[str], limit: int) -> list[Tokenized]:
        if not self._direct:
            return self._sources(problems, limit)
        encodings = self._direct.encode_batch_fast([self.prefix + problem for problem in problems])
        found = {at: (np.array(one.ids, ID), False) for at, one in enumerate(encodings) if len(one) <= limit}
        long = [at for at in range(len(problems)) if at not in found]
        found |= zip(long, self._sources([problems[at] for at in long], limit), strict=True)
        return [found[at] for at in range(len(problems))]

    def _direct_tokenizer(self) -> Tokenizer | None:
        """The library's own, if it alone gives the library's ids. Its padded tensors take most of the time."""
        if not (own := getattr(self._sentences.tokenizer, "backend_tokenizer", None)):
            return None
        direct = Tokenizer.from_str(own.to_str())
        direct.no_padding()
        direct.no_truncation()
        probes = [*_PROBES, " a ".join(self._sentences.tokenizer.all_special_tokens[:4]) or "a"]
        theirs, ours = self._ids(probes, 256), direct.encode_batch_fast([self.prefix + text for text in probes])
        return direct if [ids.tolist() for ids in theirs] == [one.ids for one in ours] else None

    def _sources(self, problems: Sequence[str], limit: int) -> list[Tokenized]:
        found = self._ids(problems, limit)
        full = [at for at, ids in enumerate(found) if len(ids) >= limit]
        longer = zip(full, self._ids([problems[at] for at in full], limit + 1), strict=True)
        cut = {at for at, ids in longer if len(ids) > limit}
        return [(ids, at in cut) for at, ids in enumerate(found)]

    def _ids(self, problems: Sequence[str], limit: int) -> list[np.ndarray]:
        if not problems:
            return []
        with _TOKENIZING:
            self._sentences.max_seq_length = limit
            batch = self._sentences.preprocess(list(problems), prompt=self.prefix)
        pairs = zip(batch["input_ids"].numpy(), batch["attention_mask"].bool().numpy(), strict=True)
        return [ids[real].astype(ID) for ids, real in pairs]

    def _forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, Any]:
        # It calls the model's `forward` itself, which passes over hooks.
        outputs, forward = [], self._backbone.forward
        self._backbone.forward = lambda **kwargs: outputs.append(forward(**kwargs | self._options)) or outputs[0]  # type: ignore[func-returns-value]
        try:
            vectors = self._sentences(inputs | self._constants)["sentence_embedding"]
        finally:
            del self._backbone.forward
        return F.normalize(vectors[:, : self._sentences.truncate_dim].float(), dim=-1), outputs[0]

    def _data_a(self, result: Tensor, last: Tensor, mask: Tensor) -> Tensor:
        return result
