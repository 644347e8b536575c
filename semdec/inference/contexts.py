"""Turning a caller's problems or features into the `Context` that a loaded model's decoder is conditioned on."""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from semdec.device.layout import Layout, pack_arrays
from semdec.device.transfer import to_device
from semdec.encoders.base import Encoder, NeededOutputs, PreparedProblem
from semdec.encoders.kinds import open_encoder
from semdec.encoders.precomputed import stack_features
from semdec.errors import SemdecError
from semdec.frozen.backbone import FeatureBatch
from semdec.frozen.hub import Pretrained
from semdec.frozen.pretrained_vocabulary import load_embedding_matrix
from semdec.frozen.vocabulary import embedding_matrix_of
from semdec.inference.arguments import batch_slices
from semdec.inference.given_features import TrainingNorms, attach_origin, prepare_given_features
from semdec.models.copying import RetokenizedSource
from semdec.models.decoder import Context, Decoder
from semdec.saved.model_folder import ModelFolder

log = logging.getLogger("semdec")


class ProblemSet(NamedTuple):
    """The problems of one call, with the function that gives the features of any batch of them."""

    problems: list[PreparedProblem]
    encode: Callable[[Sequence[PreparedProblem]], FeatureBatch]
    locations: Sequence[str] = ()
    """What a message calls each problem, if they come from rows."""

    def warn_if_cut(self) -> None:
        for location, problem in zip(self.locations, self.problems, strict=False):
            if problem.turns_were_dropped:
                log.warning(f"{location} loses its oldest turns to the model's limit.")
            if problem.end_was_cut:
                log.warning(f"{location} is cut to the model's limit of {problem.length} tokens.")


class ContextBuilder:
    """Holds a loaded model's frozen parts, the encoder and the embedding matrix, and builds contexts with them."""

    def __init__(
        self, folder: ModelFolder, decoder: Decoder, trust_remote_code: bool, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._decoder = decoder
        self._device = device
        self._info = folder.info.encoder
        record = folder.encoder_record(trust_remote_code)
        copies = decoder.config.has_copy_head

        # A decoder that ignores Data A needs only the layers up to Data B. `encode` returns Data A, and needs them all.
        self._full_encoder = open_encoder(record, NeededOutputs(retokenized=copies), device)
        self.encoder = self._full_encoder
        if None not in self._info.b_layers and not decoder.config.uses_a:
            self.encoder = open_encoder(record, NeededOutputs(data_a=False, retokenized=copies), device)

        if self._info.vocabulary:
            matrix = load_embedding_matrix(Pretrained.recorded(self._info.vocabulary, folder.path, trust_remote_code))
        else:
            matrix = embedding_matrix_of(self.encoder.backbone.model)
        self.embedding_matrix = matrix.to(device, dtype)

    def from_problems(self, problems: Any, warns: bool = True) -> ProblemSet:
        return self._prepare(self.encoder, problems, warns)

    def from_features(self, a: Any, b: Any) -> ProblemSet:
        norms = TrainingNorms(self._training_norm("standard_a"), self._training_norm("standard_b"))
        problems = prepare_given_features(a, b, self._decoder.config, self._info, self.encoder.feature_rules, norms)
        return ProblemSet(problems, partial(stack_features, pooling=self._info.pooling))

    def features(self, given: Any, batch_size: int) -> tuple[Tensor, list[Tensor]]:
        """Return Data A of all problems and Data B of each, on the CPU."""
        problems, encode, _ = self._prepare(self._full_encoder, given)
        all_a = [torch.empty(0, self._info.shape.a.width)]
        all_b: list[Tensor] = []
        for batch in batch_slices(len(problems), batch_size, "Encoding"):
            features = encode(problems[batch])
            all_a.append(features.a.cpu())
            all_b += features.b.cpu().split(features.lengths.tolist())
        for b, problem in zip(all_b, problems, strict=True):
            attach_origin(b, problem)
        return torch.cat(all_a), all_b

    def projected(self, problem_set: ProblemSet, indices: Sequence[int]) -> Context:
        """Encode a batch and project its features to the decoder's width. This is all that the predictor needs."""
        batch = [problem_set.problems[index] for index in indices]
        features = problem_set.encode(batch)
        a = self._on_device(features.a) if self._decoder.config.uses_a else None
        b = self._on_device(features.b) if self._decoder.config.uses_b else None
        token_ids = [problem.token_ids for problem in batch if problem.token_ids is not None]
        source = self.pack(token_ids)[0] if token_ids else None
        return self._decoder.context(a, b, Layout.exact(features.lengths, self._device), source)

    def context(self, problem_set: ProblemSet, indices: Sequence[int]) -> Context:
        """Return the projected features of a batch, together with the tokens that a copy head reads."""
        batch = [problem_set.problems[index] for index in indices]
        retokenized = None
        if arrays := [problem.retokenized for problem in batch if problem.retokenized is not None]:
            columns, layout = self.pack(arrays)
            retokenized = RetokenizedSource(layout, *columns.long().unbind(1))
        return self._decoder.prepare_for_copying(
            self.projected(problem_set, indices), retokenized, self.embedding_matrix
        )

    def pack(self, sequences: list[np.ndarray]) -> tuple[Tensor, Layout]:
        return pack_arrays(sequences, self._device)

    def _prepare(self, encoder: Encoder, given: Any, warns: bool = True) -> ProblemSet:
        """Prepare a caller's problems, and raise if one of them cannot be answered."""
        rows = encoder.to_rows(given)
        problems = encoder.prepare(rows)
        for row, problem in zip(rows, problems, strict=True):
            if problem.too_long_error:
                raise problem.too_long_error
            if problem.is_empty:
                raise SemdecError(f"{row.location} is empty.", "Leave it out.")
        encode = partial(self._encode_in_model_precision, encoder)
        problem_set = ProblemSet(problems, encode, [row.location for row in rows])
        if warns:
            problem_set.warn_if_cut()
        return problem_set

    def _encode_in_model_precision(self, encoder: Encoder, problems: Sequence[PreparedProblem]) -> FeatureBatch:
        # Autocast leaves the weights in fp32, which an encoder's remote code may rely on.
        needs_autocast = self.embedding_matrix.dtype == torch.bfloat16 and encoder.backbone.dtype == torch.float32
        with torch.autocast(self._device.type, torch.bfloat16) if needs_autocast else nullcontext():
            return encoder.encode(problems)

    def _on_device(self, features: Tensor) -> Tensor:
        """Copy features that a caller has given to the device. An encoder's features are there already."""
        return to_device(features, self._device) if features.is_cpu else features

    def _training_norm(self, module_name: str) -> float:
        feature_norm = getattr(self._decoder, module_name, None)
        return float(feature_norm.length) if feature_norm else 0.0
