"""The loss of one global batch and its gradient, the same however the batch is split over ranks and micro-batches."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from semdec.batches.feeder import Feeder
from semdec.batches.reader import Batch
from semdec.config import TrainConfig
from semdec.kernels import fast_kernels
from semdec.models.decoder import evaluating
from semdec.models.head import Head
from semdec.models.joint import JointModel
from semdec.training.infonce import InfoNCE
from semdec.training.proposal import Proposal
from semdec.world import World


@dataclass(frozen=True)
class Objective:
    model: JointModel
    table: Tensor
    feeder: Feeder
    train: TrainConfig
    world: World
    proposal: Proposal | None = None
    """Draws the rows of a sampled softmax."""
    compiled: bool = False

    def accumulate_gradient(self, batch: Batch, backward: Callable[[Tensor], None]) -> dict[str, Tensor]:
        """Give `backward` this rank's parts of the loss. Returns the whole batch's `loss`, and its terms unweighted.

        InfoNCE needs every embedding of the batch before any backward pass can start (GradCache). So all micro-batches
        but the last first run without a graph, for their embeddings alone, and later again in full.
        """
        model, head = self.model, self._head(batch)
        infonce = InfoNCE(batch, model.aligner.config.embed_dim, self.world) if model.aligner else None
        *earlier, last = range(len(batch.micro_batches))
        embedded_first, in_full = (earlier, [last, *earlier]) if infonce else ([], [*earlier, last])
        fed = self.feeder.feed([batch.micro_batches[index] for index in (*embedded_first, *in_full)])

        if infonce:
            for index in embedded_first:
                micro = next(fed)
                with torch.no_grad(), fast_kernels():
                    infonce.note(index, model.embeddings(micro))

        totals = dict[str, Tensor]()
        for index, micro in zip(in_full, fed, strict=True):
            with fast_kernels():
                token_losses, pairs = model(micro, head)
            terms = {name: losses.sum() * (1 / batch.tokens) for name, losses in token_losses.items()}
            if infonce:
                if index == last:
                    infonce.note(index, pairs)
                    infonce.solve()
                terms["infonce"] = infonce.term(index, pairs)
            backward(self._weighted(terms))
            totals = {name: term.detach() + totals.get(name, 0) for name, term in terms.items()}

        totals = dict(zip(totals, self.world.sum(torch.stack([*totals.values()])), strict=True))
        return {"loss": self._weighted(totals), **totals}

    def is_finite(self, batch: Batch) -> bool:
        """Whether the weights, and all that they compute on this batch, are finite on every rank."""
        head, results = self._head(batch), list[Tensor | None](self.model.parameters())
        with evaluating(self.model), fast_kernels():
            for micro in self.feeder.feed(batch.micro_batches):
                token_losses, pairs = self.model(micro, head)
                results += [*token_losses.values(), pairs]
        finite = torch.stack([x.isfinite().all() for x in results if x is not None])
        return not self.world.max(not finite.all())

    def _head(self, batch: Batch) -> Head:
        candidates = self.proposal.draw(batch.step, self.world.device) if self.proposal and batch.step else None
        return self.model.decoder.head(self.table, batch.local_tokens, self.compiled, candidates)

    def _weighted(self, terms: dict[str, Tensor]) -> Tensor:
        weights = {"ce": 1.0, "infonce": self.train.infonce_weight}
        return torch.stack([weights[name] * term for name, term in terms.items()]).sum()
