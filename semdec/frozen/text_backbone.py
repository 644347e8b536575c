"""The backbone for text: a frozen model that turns token ids into Data A and Data B."""

import inspect
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from semdec.device.kernels import fast_kernels
from semdec.device.layout import Layout
from semdec.device.transfer import to_device
from semdec.errors import SemdecError, first_line
from semdec.frozen.backbone import FORWARD_LOCK, Backbone, FeatureBatch, accepts_argument, batch_by_length, hidden_state
from semdec.frozen.vocabulary import embedding_matrix_of
from semdec.settings.run import Pooling

_DUMMY_IDS = 5, 11, 7, 13, 6, 12, 9, 4, 10, 8, 14, 3
_MIN_FILL = 0.75  # the fraction of a padded batch that must be real tokens


class TextBackbone(Backbone):
    """A frozen text model. One forward pass gives both Data A and Data B.

    A model with `backbone.embedding` has Semantic-Lite-2's interface, and returns Data A itself.
    For any other Hugging Face text model, Data A is the last hidden state, pooled and normalized.
    """

    def __init__(self, model: Any, pooling: Pooling | None = None) -> None:
        if getattr(model.config, "is_encoder_decoder", False):
            model = model.get_encoder()
        if hasattr(getattr(model, "backbone", None), "embedding"):
            super().__init__(model, trunk=model.backbone, pooling=None)
        else:
            super().__init__(model, trunk=model, pooling=pooling or "mean")
        parameters = inspect.signature(model.forward).parameters.values()
        accepts_any_keyword = any(parameter.kind is inspect.Parameter.VAR_KEYWORD for parameter in parameters)
        self._accepts_mask = accepts_argument(model, "attention_mask") or accepts_any_keyword
        self.allows_padding = True

    @property
    def dtype(self) -> torch.dtype:
        return embedding_matrix_of(self.model).dtype

    def dummy_input(self) -> np.ndarray:
        return np.array(_DUMMY_IDS)

    def __call__(self, inputs: Iterable[np.ndarray], with_b: bool = True) -> FeatureBatch:
        """Encode sequences of token ids, in padded batches of similar length."""
        sequences = list(inputs)
        token_ids = torch.from_numpy(np.concatenate(sequences)).long()
        lengths = np.array([len(sequence) for sequence in sequences])
        layout = Layout.exact(lengths, torch.device("cpu"))
        device = self.device
        min_fill = _MIN_FILL if self.allows_padding else 1

        a_parts, b_parts, sequence_order, token_order = [], [], [], []
        for batch in batch_by_length(lengths, self.max_batch_positions, min_fill):
            token_indices, is_real = layout.padded_indices(torch.from_numpy(batch), int(lengths[batch].max()))
            a, b = self._encode_or_explain(
                to_device(token_ids[token_indices], device), to_device(is_real.long(), device)
            )
            if not with_b:
                b = b[:, :, :0]
            real_indices = to_device(np.flatnonzero(is_real.numpy()), device)
            a_parts.append(a.float())
            b_parts.append(b.flatten(0, 1)[real_indices].float())
            sequence_order.append(batch)
            token_order.append(token_indices[is_real].numpy())

        a = torch.cat(a_parts)[to_device(np.concatenate(sequence_order).argsort(), device)]
        b = torch.cat(b_parts)[to_device(np.concatenate(token_order).argsort(), device)]
        return FeatureBatch(a, b, lengths)

    @torch.no_grad()
    def encode_padded(self, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return Data A (batch, width) and Data B (batch, length, width) of one padded batch."""
        model_output, trunk_output = self._run(input_ids, attention_mask)
        last_hidden = trunk_output.last_hidden_state
        states = [hidden_state(trunk_output, layer) for layer in self.layers]
        if wrong_lengths := {state.shape[1] for state in (*states, last_hidden)} - {input_ids.shape[1]}:
            raise SemdecError(
                f"the encoder gives {min(wrong_lengths)} vectors for {input_ids.shape[1]} tokens, "
                "and not one for each.",
                "Pass another --layer or --encoder, or bring its features as your own.",
            )
        return self._data_a(model_output, last_hidden, attention_mask), torch.cat(states, 2)

    def _encode_or_explain(self, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Call `encode_padded`, and turn a failure of the model into an error with a remedy."""
        length = input_ids.shape[1]
        try:
            return self.encode_padded(input_ids, attention_mask)
        except torch.OutOfMemoryError as error:
            raise SemdecError(
                f"the GPU ran out of memory in the encoder, on problems of up to {length:,} tokens.",
                "Build the shards with a lower --max_source_tokens. In training, first lower --train.micro_tokens.",
            ) from error
        except (RuntimeError, IndexError) as error:
            raise SemdecError(
                f"the encoder fails on a problem of {length:,} tokens: {first_line(error)}.",
                "Build with --overwrite, and with a --prefix if that is short, or a lower --max_source_tokens.",
            ) from error

    def _run(self, input_ids: Tensor, attention_mask: Tensor) -> tuple[Any, Any]:
        """Return the output of the model and the output of its trunk."""
        inputs = {"input_ids": input_ids}
        if self._accepts_mask:
            inputs["attention_mask"] = attention_mask
        with FORWARD_LOCK, fast_kernels():
            return self._forward(inputs)

    def _forward(self, inputs: dict[str, Tensor]) -> tuple[Any, Any]:
        trunk_outputs = []

        def add_options(module: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
            return args, kwargs | self._forward_options

        def record_output(module: Any, args: tuple, output: Any) -> None:
            trunk_outputs.append(output)

        with (
            self._trunk.register_forward_pre_hook(add_options, with_kwargs=True),
            self._trunk.register_forward_hook(record_output),
        ):
            model_output = self.model(**inputs)
        return model_output, trunk_outputs[0]

    def _data_a(self, model_output: Any, last_hidden: Tensor, mask: Tensor) -> Tensor:
        if not self.pooling:
            return model_output
        return F.normalize(_pool(last_hidden.float(), mask, self.pooling), dim=-1)

    def _dummy_output(self) -> Any:
        ids = torch.arange(1, 9, device=self.device)[None]
        return self._run(ids, torch.ones_like(ids))[1]


def _pool(hidden: Tensor, mask: Tensor, pooling: Pooling) -> Tensor:
    """Reduce (batch, length, width) to the mean of each sequence's real tokens, or to its first or last one."""
    if pooling == "mean":
        return hidden.masked_fill(mask[..., None] == 0, 0).sum(1) / mask.sum(1, keepdim=True)
    # argmax returns the first of equal maxima.
    position = mask.long().argmax(1) if pooling == "cls" else mask.cumsum(1).argmax(1)
    return hidden[torch.arange(len(hidden), device=hidden.device), position]
