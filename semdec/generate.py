"""Using a trained model: problems in, answers out."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from semdec.data.hub import load_encoder
from semdec.data.packed import Packed
from semdec.data.tokens import Tokenizers
from semdec.errors import SemdecError, check_text
from semdec.inputs.rows import Row
from semdec.models.decoder import evaluating
from semdec.models.sampling import sample
from semdec.saved.model_folder import find_model, read_model
from semdec.world import local_device

log = logging.getLogger("semdec")

_TYPICAL_ANSWER_TOKENS = 128
_COLDEST, _HOTTEST = 1e-45, 3.4e38  # the range of fp32


@dataclass(frozen=True)
class Answer:
    thinking: str
    solution: str
    finished: bool
    """False if the token limit ended it, and not its own EOS."""

    def __str__(self) -> str:
        return "\n\n".join(filter(None, (self.thinking, self.solution)))


class TrainedModel:
    """A decoder with its frozen encoder and tokenizer. Only `semdec.load` makes one."""

    def __init__(self, path: Path, trust_remote_code: bool, best: bool, device: torch.device) -> None:
        self._decoder, info, self._tokenizers = read_model(path, best, device)
        self._encoder = load_encoder(info.encoder, find_model(path), trust_remote_code, device)
        self._table = self._encoder.table.float()

    def generate(
        self,
        problems: str | Sequence[str],
        *,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int = 0,
        batch_size: int = 32,
    ) -> list[Answer]:
        """An answer for each problem. Temperature 0 is greedy. The default limit is the model's longest target."""
        text = self._tokenizers.text
        limit = text.max_target_tokens if max_new_tokens is None else max_new_tokens
        if limit < 1 or batch_size < 1 or not 0 <= temperature < math.inf:
            raise SemdecError(
                f"max_new_tokens is {limit}, batch_size {batch_size} and temperature {temperature}.",
                "The first two must be at least 1, and the temperature at least 0.",
            )
        if not 0 < top_p <= 1:
            raise SemdecError(f"top_p is {top_p}.", "It must be above 0 and at most 1.")
        if temperature and not _COLDEST <= temperature <= _HOTTEST:
            raise SemdecError(
                f"the temperature {temperature} is past what fp32 can hold.", "Pass 0 for greedy answers."
            )
        if not -(2**63) <= seed < 2**64:
            raise SemdecError(f"the seed {seed} does not fit in 64 bits.", "Pass a smaller one.")
        sources = self._sources([problems] if isinstance(problems, str) else problems)
        generator = torch.Generator(self._table.device).manual_seed(seed)
        rows: list[list[int]] = []
        with evaluating(self._decoder):
            expected_tokens = len(sources) * min(limit, _TYPICAL_ANSWER_TOKENS)
            head = self._decoder.head(self._table, expected_tokens)
            for start in range(0, len(sources), batch_size):
                batch = Packed.of(sources[start : start + batch_size])
                rows += sample(
                    self._decoder,
                    self._decoder.context(*self._encoder(batch), len(batch), batch.values.to(self._table.device)),
                    head,
                    bos_id=text.bos_id,
                    eos_id=text.eos_id,
                    vocab_size=self._tokenizers.vocab_size,
                    max_new_tokens=limit,
                    temperature=temperature,
                    top_p=top_p,
                    generator=generator,
                )
        return [read_answer(ids, self._tokenizers) for ids in rows]

    def _fitted(self, row: Row) -> str:
        """A row's problem as a build would keep it: a long conversation loses its oldest turns."""
        problem = self._tokenizers.latest(row.turns) if row.turns else row.text.problem
        if problem != row.text.problem:
            log.warning(f"{row.where} loses its oldest turns to the model's limit.")
        return problem

    def _sources(self, problems: Sequence[str]) -> list[np.ndarray]:
        for number, problem in enumerate(problems, 1):
            check_text(problem, f"problem {number}")
        sources = self._tokenizers.sources([problem.strip() for problem in problems])
        for number, (problem, (ids, cut)) in enumerate(zip(problems, sources, strict=True), 1):
            if not problem.strip() or not len(ids):
                raise SemdecError(f"problem {number} is empty.", "Leave it out.")
            if cut:
                log.warning(f"problem {number} is cut to the model's limit of {len(ids)} tokens.")
        return [ids for ids, _ in sources]


def read_answer(ids: list[int], tokenizers: Tokenizers) -> Answer:
    finished = ids[-1] == tokenizers.text.eos_id
    return Answer(*tokenizers.read_target(ids[:-1] if finished else ids, finished), finished)


def load(
    path: str | Path, *, trust_remote_code: bool = False, best: bool = False, device: str | torch.device | None = None
) -> TrainedModel:
    """Open a run's folder, or a copy of its `model/`, on a GPU if there is one.

    `best` takes the run's checkpoint with the lowest validation loss in place of its latest weights.
    """
    return TrainedModel(Path(path), trust_remote_code, best, local_device() if device is None else torch.device(device))
