"""What makes a text's Data A and Data B: a tokenizer, a frozen encoder, a layer and a pooling."""

import inspect
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from semdec.device.kernels import fast_kernels
from semdec.device.transfer import Packed, slots_of, starts_of, to_device
from semdec.errors import SemdecError, summary
from semdec.frozen.backbone import CPU_SLOTS, GPU_SLOTS, ONE_AT_A_TIME, Backbone, takes
from semdec.frozen.tokens import PlainTokenizer, Tokenized, Tokenizers
from semdec.frozen.vocabulary import embedding_matrix_of
from semdec.settings.run import Pooling
from semdec.shards.manifest import EncoderInfo, EncoderShape, FeatureSpec, TextFormat
from semdec.shards.samples import ID


class SourceTokenizer:
    def __init__(self, tokenizers: Tokenizers, text: TextFormat, info: EncoderInfo, encoder: Callable[[], Any]) -> None:
        """It asks for the `encoder` only if that does its own tokenizing."""
        own, prefix, self._limit = tokenizers.source, info.prefix, text.max_source_tokens
        self._encoder = encoder if info.pooling == "sentence-transformers" else None
        self._plain = PlainTokenizer(own, None) if own else PlainTokenizer(tokenizers.main, text)
        self._prefix = prefix or ""
        self._room = text.max_source_tokens - len(self._plain.before) - len(self._plain.after)
        if prefix and len(self._plain.ids([prefix])[0]) >= self._room:
            raise SemdecError(
                f"--prefix leaves no room for a problem in {text.max_source_tokens} tokens.",
                "Shorten it, or raise --max_source_tokens.",
            )

    def sources(self, problems: Sequence[str]) -> list[Tokenized]:
        """The encoder's input, with the prefix and the special tokens that its tokenizer adds."""
        if self._encoder:
            return self._encoder().sources(problems, self._limit)
        before, after, room = self._plain.before, self._plain.after, self._room
        found = self._plain.ids([self._prefix + problem for problem in problems])
        return [(np.array(before + ids[:room] + after, ID), len(ids) > room) for ids in found]

    def latest(self, turns: Sequence[str]) -> str:
        """A conversation from its oldest turn on that lets it fit, or else its last turn alone."""

        def fits(start: int) -> bool:
            ((_, cut),) = self.sources(["\n\n".join(turns[start:])])
            return not cut

        return "\n\n".join(turns[bisect_left(range(len(turns) - 1), True, key=fits) :])


class TextBackbone(Backbone):
    """Reads ids. One backbone pass gives both Data A and Data B.

    A model with `backbone.embedding` has Semantic-Lite-2's interface: it returns Data A itself.
    For any other Hugging Face text model, Data A is the last hidden state, pooled and normalized.
    """

    def __init__(self, model: Any, pooling: Pooling | None = None) -> None:
        if getattr(model.config, "is_encoder_decoder", False):
            model = model.get_encoder()
        if hasattr(getattr(model, "backbone", None), "embedding"):
            super().__init__(model, model.backbone, None)
        else:
            super().__init__(model, model, pooling or "mean")
        kinds = {parameter.kind for parameter in inspect.signature(model.forward).parameters.values()}
        self._masks = takes(model, "attention_mask") or inspect.Parameter.VAR_KEYWORD in kinds
        self.may_pad = True
        """If not, only texts of one length share a pass."""

    @property
    def dtype(self) -> torch.dtype:
        return embedding_matrix_of(self.model).dtype

    @torch.no_grad()
    def padded(self, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Data A (B, A) and Data B (B, L, H) of a padded batch."""
        result, output = self._run(input_ids, attention_mask)
        b = output.last_hidden_state if self.layer is None else output.hidden_states[self.layer]
        if shortened := {b.shape[1], output.last_hidden_state.shape[1]} - {input_ids.shape[1]}:
            raise SemdecError(
                f"the encoder gives {min(shortened)} vectors for {input_ids.shape[1]} tokens, and not one for each.",
                "Pass another --layer or --encoder, or bring its features as your own.",
            )
        return self._data_a(result, output.last_hidden_state, attention_mask), b

    def __call__(self, source: Packed, with_b: bool = True) -> tuple[Tensor, Packed]:
        """For ids on the host."""
        device, starts = self.device, starts_of(source.lengths)
        a_parts, b_parts, samples, rows = [], [], [], []
        max_slots = CPU_SLOTS if device.type == "cpu" else GPU_SLOTS
        for group in _similar_lengths(source.lengths, max_slots, 0.75 if self.may_pad else 1):
            slots, real = slots_of(starts[group], source.lengths[group])
            ids, mask = to_device(source.values[slots].long(), device), to_device(real.astype(int), device)
            try:
                a, b = self.padded(ids, mask)
            except torch.OutOfMemoryError as error:
                raise SemdecError(
                    f"the GPU ran out of memory in the encoder, on problems of up to {ids.shape[1]:,} tokens.",
                    "Build the shards with a lower --max_source_tokens. In training, first lower --train.micro_tokens.",
                ) from error
            except (RuntimeError, IndexError) as error:
                raise SemdecError(
                    f"the encoder fails on a problem of {ids.shape[1]:,} tokens: {summary(error)}.",
                    "Build with --overwrite, and with a --prefix if that is short, or a lower --max_source_tokens.",
                ) from error
            a_parts.append(a.float())
            b_parts.append(
                b[:, :, : None if with_b else 0].flatten(0, 1)[to_device(np.flatnonzero(real), device)].float()
            )
            samples.append(group)
            rows.append(slots[real])
        a = torch.cat(a_parts)[to_device(np.concatenate(samples).argsort(), device)]
        b = torch.cat(b_parts)[to_device(np.concatenate(rows).argsort(), device)]
        return a, source.like(b)

    def _run(self, input_ids: Tensor, attention_mask: Tensor) -> tuple[Any, Any]:
        """The model's output, and its backbone's."""
        with ONE_AT_A_TIME, fast_kernels():
            return self._forward({"input_ids": input_ids} | ({"attention_mask": attention_mask} if self._masks else {}))

    def _forward(self, inputs: dict[str, Tensor]) -> tuple[Any, Any]:
        outputs = []
        with (
            self._backbone.register_forward_pre_hook(lambda _, a, kw: (a, kw | self._options), with_kwargs=True),
            self._backbone.register_forward_hook(lambda _, __, output: outputs.append(output)),
        ):
            return self.model(**inputs), outputs[0]

    def _data_a(self, result: Tensor, last: Tensor, mask: Tensor) -> Tensor:
        return F.normalize(self._pool(last.float(), mask), dim=-1) if self.pooling else result

    def _hidden_states(self) -> tuple[Tensor, ...]:
        ids = torch.arange(1, 9, device=self.device)[None]
        return getattr(self._run(ids, torch.ones_like(ids))[1], "hidden_states", None) or ()

    def _pool(self, b: Tensor, mask: Tensor) -> Tensor:
        if self.pooling == "mean":
            return b.masked_fill(mask[..., None] == 0, 0).sum(1) / mask.sum(1, keepdim=True)
        position = (mask.long() if self.pooling == "cls" else mask.cumsum(1)).argmax(1)  # the first of equal maxima
        return b[torch.arange(len(b), device=b.device), position]


def measure_features(encoder: TextBackbone, tokens: int) -> tuple[FeatureSpec, FeatureSpec]:
    """Data A and Data B, from ids spread over the first `tokens`."""
    last = min(tokens, len(embedding_matrix_of(encoder.model))) - 1
    ids = torch.linspace(0, last, 128, device=encoder.device).long().view(8, 16)
    a, b = encoder.padded(ids, torch.ones_like(ids))
    return feature_spec_of(a), feature_spec_of(b)


def shape_of(a: FeatureSpec, b: FeatureSpec, embedding_matrix: Tensor, tokens: int) -> EncoderShape:
    """Only the first `tokens` rows of the table are measured: the others may never have been trained."""
    known = embedding_matrix[:tokens]
    return EncoderShape(a, b, feature_spec_of(known[:: 1 + len(known) // 4096]), len(embedding_matrix))


def feature_spec_of(values: Tensor) -> FeatureSpec:
    return FeatureSpec.of(values.shape[-1], float(values.float().square().mean().sqrt()) or 1)


def _similar_lengths(lengths: np.ndarray, max_slots: int, real_share: float) -> Iterator[np.ndarray]:
    """Groups of sequences that, once padded, fill at most `max_slots`, of which at least this share is real."""
    order = np.argsort(-lengths, kind="stable")
    while len(order):
        longest = lengths[order[0]]
        group = order[: max(1, max_slots // longest)]
        full = np.cumsum(lengths[group]) >= real_share * longest * np.arange(1, len(group) + 1)
        yield group[full]
        order = order[full.sum() :]
