"""Measuring the width and the scale of a backbone's features and of an embedding matrix."""

import torch
from torch import Tensor

from semdec.frozen.text_backbone import TextBackbone
from semdec.frozen.vocabulary import embedding_matrix_of
from semdec.shards.manifest import EncoderShape, FeatureSpec

_MEASURED_EMBEDDINGS = 4096


def measure_text_features(backbone: TextBackbone, vocab_size: int) -> tuple[FeatureSpec, FeatureSpec]:
    """Measure Data A and Data B on dummy sequences whose token ids are spread over the vocabulary."""
    last_id = min(vocab_size, len(embedding_matrix_of(backbone.model))) - 1
    ids = torch.linspace(0, last_id, 128, device=backbone.device).long().view(8, 16)
    a, b = backbone.encode_padded(ids, torch.ones_like(ids))
    return feature_spec_of(a), feature_spec_of(b)


def encoder_shape(a: FeatureSpec, b: FeatureSpec, embedding_matrix: Tensor, vocab_size: int) -> EncoderShape:
    """Measure the embedding matrix, and combine it with the specs of Data A and Data B.

    Embeddings past `vocab_size` are left out of the measurement, because they may never have been trained.
    """
    trained = embedding_matrix[:vocab_size]
    stride = 1 + len(trained) // _MEASURED_EMBEDDINGS
    return EncoderShape(a, b, table=feature_spec_of(trained[::stride]), table_rows=len(embedding_matrix))


def feature_spec_of(vectors: Tensor) -> FeatureSpec:
    rms = float(vectors.float().square().mean().sqrt())
    return FeatureSpec.of(vectors.shape[-1], rms or 1)
