"""The model that a job trains: the decoder and, if the InfoNCE loss is used, the aligner.

Shapes use B for the number of samples and N for the number of packed target tokens.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from semdec.device.layout import Layout
from semdec.models.aligner import Aligner
from semdec.models.buckets import Bins
from semdec.models.copying import RetokenizedSource
from semdec.models.decoder import Context, Decoder
from semdec.models.dropout import Dropout, MaskBank, make_mask_bank
from semdec.models.head import Head
from semdec.models.scaling import NO_SCALING, ScaleFactors
from semdec.settings.run import ModelConfig, YEncoderConfig
from semdec.shards.manifest import EncoderShape


@dataclass(frozen=True)
class MicroBatch:
    """A `MicroBatch` is the input of one forward pass: packed token ids and features, with their layouts."""

    source_layout: Layout
    """The layout of the problems' token ids and of Data B."""
    source_ids: Tensor
    """The problems' token ids."""
    a: Tensor | None
    """Data A, which has one vector for each problem."""
    b: Tensor | None
    """Data B, which has one vector for each token or frame of a problem."""
    retokenized: RetokenizedSource | None
    """The problems in the decoder's vocabulary, if a copy head needs them and the encoder has another vocabulary."""
    target_layout: Layout
    """The layout of `inputs` and `labels`."""
    inputs: Tensor
    """The target ids without their EOS."""
    labels: Tensor
    """The target ids without their BOS."""
    y_layout: Layout | None = None
    """The layout of the Y-Encoder's input, if there is an aligner."""
    y_ids: Tensor | None = None
    """The solutions' token ids in the Y-Encoder's vocabulary, if there is an aligner."""
    dropout: Dropout | None = None
    bins: Bins | None = None
    """The samples' bins, which only a copy head with static shapes needs."""


@dataclass(frozen=True)
class ParameterGroup:
    """A `ParameterGroup` is a set of parameters that share an update rule and a learning rate."""

    parameters: dict[str, nn.Parameter]
    """The parameters, by the names under which they are stored."""
    lr_multiplier: float = 1.0
    matrices: dict[str, int] = field(default_factory=dict)
    """The number of matrices that are stacked in each parameter. It is empty except in the group that Muon trains."""


class Outputs(NamedTuple):
    """The result of a forward pass of `JointModel`."""

    token_losses: dict[str, Tensor]
    """Each loss by name, with a value for each target token, (N,), and 0 for padding. A step minimizes their means."""
    embedding_pairs: Tensor | None
    """The result of `JointModel.embeddings`, if there is an aligner."""
    ctc_logits: Tensor | None
    """The result of `CtcHead.logits`, if there is a CTC head."""


class JointModel(nn.Module):
    """A `JointModel` holds the decoder and the optional aligner, and computes their outputs for a micro-batch."""

    def __init__(
        self,
        model: ModelConfig,
        y: YEncoderConfig | None,
        shape: EncoderShape,
        max_target_tokens: int,
        scale_factors: ScaleFactors = NO_SCALING,
    ) -> None:
        super().__init__()
        self.decoder = Decoder(model, shape, max_target_tokens, scale_factors)
        self.aligner = Aligner(model, y) if y else None
        self._b_width = shape.b.width

    def forward(self, micro: MicroBatch, head: Head) -> Outputs:
        projected = self._project_features(micro)
        context = self.decoder.prepare_for_copying(projected, micro.retokenized, head.embedding_matrix)
        token_losses = {"ce": self._nll(micro, context, head)}
        embedding_pairs = self._embedding_pairs(micro, projected) if self.aligner else None
        ctc_head = self.decoder.ctc_head
        ctc_logits = ctc_head.logits(projected.frames) if ctc_head and projected.frames else None
        return Outputs(token_losses, embedding_pairs, ctc_logits)

    def nll(self, micro: MicroBatch, head: Head) -> Tensor:
        """Return the cross-entropy of each target token, (N,), without running the aligner."""
        return self._nll(micro, self.context(micro, head.embedding_matrix), head)

    def embeddings(self, micro: MicroBatch) -> Tensor:
        """Return unit vectors (B, 2, embed_dim): each sample's predicted embedding, and the Y-Encoder's actual one."""
        return self._embedding_pairs(micro, self._project_features(micro))

    def context(self, micro: MicroBatch, embedding_matrix: Tensor) -> Context:
        """Return the context that the decoder is conditioned on."""
        return self.decoder.prepare_for_copying(self._project_features(micro), micro.retokenized, embedding_matrix)

    def _project_features(self, micro: MicroBatch) -> Context:
        return self.decoder.context(micro.a, micro.b, micro.source_layout, micro.source_ids, micro.dropout)

    def _nll(self, micro: MicroBatch, context: Context, head: Head) -> Tensor:
        states = self.decoder.states(
            micro.inputs, micro.target_layout, context, head.embedding_matrix, micro.dropout, micro.bins
        )
        return self.decoder.nll(states, micro.labels, micro.target_layout, context, head)

    def _embedding_pairs(self, micro: MicroBatch, context: Context) -> Tensor:
        assert self.aligner is not None
        assert micro.y_layout is not None
        assert micro.y_ids is not None
        actual = self.aligner.y_encoder.embed_packed(micro.y_ids, micro.y_layout, micro.dropout)
        predicted = self.aligner.predict(context)
        return torch.stack([predicted, actual], 1)

    def mask_bank(self, like: Tensor) -> MaskBank:
        """Create a mask bank that covers every dropout site of the model, with the dtype and the device of `like`."""
        config = self.decoder.config
        rates = {self.decoder.dropout_rate}
        if config.is_modern:
            rates.add(self.decoder.dropout_rate / 2)  # for `Masks.drop_tokens`
        layers = config.num_decoder_layers
        width = max(config.d_model, config.dim_feedforward, self._b_width)
        if self.aligner:
            y_config = self.aligner.config
            rates.add(y_config.dropout)
            layers = max(layers, y_config.num_blocks)
            width = max(width, y_config.hidden_dim)
        return make_mask_bank(rates, layers, width, like)

    def weights(self) -> dict[str, nn.Parameter]:
        """Return all parameters, by the names that they have in checkpoints and model folders."""
        return {_stored_name(name): parameter for name, parameter in self.named_parameters()}

    def constants(self) -> dict[str, Tensor]:
        """Return the persistent buffers, which are stored with the parameters but are not trained."""
        buffers = dict(self.decoder.named_buffers())
        return {name: buffers[name] for name in self.decoder.state_dict() if name in buffers}

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Use these tensors, without copying them, as the parameters and constants. All names and shapes must match."""
        module_names = {_stored_name(name): name for name in self.state_dict()}
        self.load_state_dict({module_names.get(name, name): weight for name, weight in weights.items()}, assign=True)

    def parameter_groups(self, optimizer: str) -> list[ParameterGroup]:
        """Split the parameters into a default group, Muon's matrices, and the Y-Encoder with its own learning rate."""
        remaining = self.weights()
        groups = []
        if optimizer == "muon":
            matrix_counts = self._muon_matrix_counts()
            parameters = {name: remaining.pop(name) for name in matrix_counts}
            groups.append(ParameterGroup(parameters, matrices=matrix_counts))
        if self.aligner:
            parameters = {name: remaining.pop(name) for name, _ in self.aligner.y_encoder.named_parameters("y_encoder")}
            groups.append(ParameterGroup(parameters, lr_multiplier=self.aligner.config.lr_multiplier))
        return [ParameterGroup(remaining), *groups]

    def _muon_matrix_counts(self) -> dict[str, int]:
        """Return `Decoder.muon_matrix_counts` by stored name, sorted so that Muon finds equal shapes side by side."""
        weights = self.weights()
        counts_by_weight = self.decoder.muon_matrix_counts()
        counts = {name: counts_by_weight[weight] for name, weight in weights.items() if weight in counts_by_weight}

        def matrix_shape(name: str) -> tuple[int, int]:
            stacked_height, width = weights[name].shape
            return stacked_height // counts[name], width

        return {name: counts[name] for name in sorted(counts, key=matrix_shape)}

    def count_trained_parameters(self) -> int:
        """Count the parameters that get a gradient with this model's conditioning."""
        unused = self.decoder.count_unused_parameters()
        if self.aligner:
            unused += self.aligner.count_unused_parameters()
        return sum(parameter.numel() for parameter in self.parameters()) - unused


def _stored_name(name: str) -> str:
    """Return the name under which a parameter is stored, which is its name within the decoder or the aligner."""
    return name.removeprefix("decoder.") if name.startswith("decoder.") else name.removeprefix("aligner.")
