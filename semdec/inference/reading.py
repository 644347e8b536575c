"""From texts, files or features to what a trained model's decoder is given of them."""

import logging
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from semdec.device.layout import Layout
from semdec.device.transfer import Packed, to_device
from semdec.errors import SemdecError
from semdec.frozen.hub import Pretrained, load_encoder
from semdec.frozen.retokenizer import Retokenizer
from semdec.frozen.text import SourceTokenizer
from semdec.frozen.vocabulary import embedding_matrix_of
from semdec.inference.arguments import Given, checked, listed, listed_features, listed_media, spans
from semdec.inputs.media import Media
from semdec.models.copying import RetokenizedSource
from semdec.models.decoder import Context, Decoder
from semdec.saved.model_folder import ModelFolder
from semdec.shards.manifest import MediaKind
from semdec.shards.samples import text_hash

log = logging.getLogger("semdec")

_LOADING = threading.Lock()  # transformers changes global state while it loads


class Problems(NamedTuple):
    context: Callable[[list[int]], Context]
    """What the decoder is given of those that have these numbers."""
    hashes: list[int]
    lengths: Sequence[float]
    projected: Callable[[list[int]], Context]
    """The context as the predictor takes it, without a copy head's tokens."""


class ProblemReader:
    """Holds all that is frozen: the encoder with its tokenizer, and the table."""

    def __init__(
        self, folder: ModelFolder, decoder: Decoder, trust_remote_code: bool, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._path, self._info, self._decoder = folder.path, folder.info, decoder
        self._trust_remote_code, self._device = trust_remote_code, device
        tokenizers, text, encoder = folder.tokenizers, folder.info.text, folder.info.encoder
        self.source = SourceTokenizer(tokenizers, text, encoder, self._encoder)
        self._speller = Retokenizer(tokenizers, text, encoder) if encoder.spells and decoder.config.copies else None
        self._encoders: dict[bool, Any] = {}
        if encoder.vocabulary:
            embedding_matrix = Pretrained.recorded(
                encoder.vocabulary, folder.path, trust_remote_code
            ).embedding_matrix()
        else:
            embedding_matrix = embedding_matrix_of(self._encoder().model)
        self.embedding_matrix = embedding_matrix.to(device, dtype)

    def __getstate__(self) -> dict[str, Any]:
        """A copy in another process loads the encoder for itself, since that may be remote code."""
        return vars(self) | {"_encoders": {}}

    @property
    def kind(self) -> MediaKind | None:
        return self._info.encoder.kind

    def encode(self, given: Given, batch_size: int) -> tuple[Tensor, list[Tensor]]:
        sources, spellings, hashes = self._sources(given, whole=True)
        all_a, all_b = [torch.empty(0, self._info.encoder.shape.a.width)], list[Tensor]()
        for span in spans(len(sources), batch_size, "Encoding"):
            a, b = self._encoded(sources[span], whole=True)
            all_a.append(a.cpu())
            all_b += b.values.cpu().split(b.lengths.tolist())
        for rows, ids, own in zip(all_b, spellings or sources, hashes, strict=True):
            vars(rows)["semdec_origin"] = [] if self.kind else ids.tolist(), own
        return torch.cat(all_a), all_b

    def of(self, given: Given, places: Sequence[str] = ()) -> Problems:
        sources, spellings, hashes = self._sources(given, places)

        def projected(some: list[int]) -> Context:
            a, b = self._encoded(own := [sources[at] for at in some])
            ids = None if self.kind else self.packed(own)[0]
            return self._decoder.context(a, b.values, Layout.exact(b.lengths, self._device), ids)

        def context(some: list[int]) -> Context:
            spelling = self._spelling([spellings[at] for at in some]) if spellings else None
            return self._decoder.with_tokens(projected(some), spelling, self.embedding_matrix)

        return Problems(context, hashes, [x.seconds if self.kind else len(x) for x in sources], projected)

    def of_features(self, a: Any, b: Any) -> Problems:
        info = self._info
        model, limit = info.config.model, sys.maxsize if self.kind else info.text.max_source_tokens
        features, origins = listed_features(a, b, model, info.encoder, (self._length("a"), self._length("b")))
        if model.copies and not all(origin and np.ndim(origin[0]) == 1 + info.encoder.spells for origin in origins):
            raise SemdecError(
                "this model copies tokens of its problem, which only the tensors that its `encode` gave can tell it.",
                "Change those in place, or train with --model.head tied.",
            )
        if cut := sum(row.b is not None and len(row.b) > limit for row in features):
            log.warning(f"{cut:,} of Data B are cut to the model's limit of {limit:,} rows.")

        def context(some: list[int]) -> Context:
            rows, a, b, ids, spelling = [features[at] for at in some], None, None, None, None
            layout = Layout.exact(np.ones(len(rows)), self._device)
            if model.uses_a:
                a = to_device(np.stack([row.data_a(info.encoder.pooling) for row in rows]), self._device)
            if model.uses_b:
                b, layout = self.packed([row.b[:limit] for row in rows if row.b is not None])
            if model.copies:
                tokens = [np.array(origin[0]) for at in some if (origin := origins[at])]
                ids, spelling = (None, self._spelling(tokens)) if self._speller else (self.packed(tokens)[0], None)
            return self._decoder.with_tokens(self._decoder.context(a, b, layout, ids), spelling, self.embedding_matrix)

        hashes = [origin[1] if origin else row.digest for row, origin in zip(features, origins, strict=True)]
        return Problems(context, hashes, [0 if row.b is None else len(row.b) for row in features], context)

    def _sources(
        self, given: Given, places: Sequence[str] = (), whole: bool = False
    ) -> tuple[list[Any], list[np.ndarray], list[int]]:
        """The encoder's ids or the files, the spellings if the decoder copies from those, and the problems' hashes."""
        if self._info.encoder.is_own:
            raise SemdecError(
                "this model was trained on features of your own, so it has no encoder to read a text with.",
                "Give features to `decode`, or to `semdec generate` in a --file.",
            )
        if self.kind:
            files = listed_media(given, self.kind)
            self._check_lengths(files, whole)
            return files, [], [file.digest for file in files]
        sources = self.source.sources(problems := listed(given))
        sources, spellings = self._speller.spelled(problems, sources) if self._speller else (sources, [])
        return checked(problems, sources, "problem", places), spellings, list(map(text_hash, problems))

    def _check_lengths(self, files: list[Media], whole: bool) -> None:
        """An answer to the start of a clip would pass for one to all of it."""
        longest = max(files, key=lambda file: file.seconds, default=None)
        if longest and longest.seconds > (limit := self._encoder(whole).longest(self._info.text.max_source_tokens)):
            raise SemdecError(
                f"{longest} lasts {longest.seconds:.4g} seconds, and this model hears at most {limit:.4g}.",
                "Cut it at its pauses, and give the parts.",
            )

    def packed(self, arrays: list[np.ndarray]) -> tuple[Tensor, Layout]:
        packed = Packed.of(arrays)
        return to_device(packed.values, self._device), Layout.exact(packed.lengths, self._device)

    def _spelling(self, spellings: list[np.ndarray]) -> RetokenizedSource:
        rows, layout = self.packed(spellings)
        return RetokenizedSource(layout, *rows.long().unbind(1))

    def _length(self, side: str) -> float:
        return float(standard.length) if (standard := getattr(self._decoder, f"standard_{side}", None)) else 0.0

    def _encoder(self, whole: bool = False) -> Any:
        """Loaded on first use. Unless it must be `whole`, it lacks the layers that the decoder does not need."""
        info = self._info.encoder
        whole = whole or self._decoder.config.uses_a or info.layer is None
        with _LOADING:
            if whole not in self._encoders:
                self._encoders[whole] = load_encoder(info, self._path, self._trust_remote_code, self._device, whole)
        return self._encoders[whole]

    def _encoded(self, sources: list[Any], whole: bool = False) -> tuple[Tensor, Packed]:
        """By autocast, because an encoder's own code may count on the types of its weights."""
        encoder = self._encoder(whole)
        rounds = (self.embedding_matrix.dtype, encoder.dtype) == (torch.bfloat16, torch.float32)
        with torch.autocast(self._device.type, torch.bfloat16) if rounds else nullcontext():
            return encoder((file.decoded(encoder.rate) for file in sources) if self.kind else Packed.of(sources))
