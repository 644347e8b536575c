"""These formulas estimate the memory that a run needs on each GPU.

`itemsize` is the size of one number in the training precision, in bytes. A `Flops` argument is used only for the
configs and the encoder's shape that it holds.
"""

import numpy as np

from semdec.batches.static_shapes import StaticShapes
from semdec.models.ctc import EXPANSION, NUM_BLOCKS, NUM_CLASSES
from semdec.models.flops import Flops
from semdec.models.head import MAX_GPU_CHUNK_LOGITS
from semdec.models.match_features import NUM_MATCH_FEATURES
from semdec.settings.run import ModelConfig

_FP32_BYTES = 4


def model_state_bytes(flops: Flops, num_parameters: int, itemsize: int, ranks: int) -> int:
    """Return the memory for the embedding matrix, the weights, their gradients and the optimizer's state."""
    vocab_size = flops.shape.table_rows
    embedding_dim = flops.shape.table.width
    logits_per_token = flops.train.softmax_size(vocab_size)

    embedding_elements = vocab_size * embedding_dim
    if logits_per_token < vocab_size:  # A sampled softmax copies the embeddings of its candidates.
        embedding_elements += logits_per_token * embedding_dim
    embedding_elements += logits_per_token * flops.model.d_model  # The head projects the embeddings to d_model.

    # Besides the weights, there are three copies of a micro-batch's gradient: per parameter, flattened, and ZeRO's.
    weight_and_gradient_elements = 4 * num_parameters
    # In fp32, each rank has its partition of the weights, the two moments and the gradient, and a full-size buffer in
    # which it accumulates the gradients of its micro-batches.
    fp32_elements = 4 * num_parameters // ranks + num_parameters
    return itemsize * (embedding_elements + weight_and_gradient_elements) + _FP32_BYTES * fp32_elements


def micro_batch_bytes(flops: Flops, static_shapes: StaticShapes, itemsize: int) -> int:
    """Estimate the memory of a micro-batch: the activations saved for the backward pass, and one chunk of logits."""
    model, y_encoder, shape = flops.model, flops.y, flops.shape
    tokens = static_shapes.tokens

    per_layer = 20 * model.d_model + 3 * model.dim_feedforward
    elements = tokens.labels * (4 * shape.table.width + model.num_decoder_layers * per_layer)
    if model.uses_b:
        per_source_token = 2 * shape.b.width + (4 * model.num_decoder_layers + 5) * model.d_model
        elements += max(tokens.source // (model.ctc_stride or 1), tokens.retokenized) * per_source_token
    if y_encoder:
        elements += tokens.y * 20 * y_encoder.hidden_dim * y_encoder.num_blocks
    elements += 2 * min(MAX_GPU_CHUNK_LOGITS, flops.train.softmax_size(shape.table_rows) * tokens.labels)
    return (
        itemsize * elements
        + copy_head_bytes(model, static_shapes, itemsize)
        + ctc_bytes(model, static_shapes, itemsize)
    )


def ctc_bytes(model: ModelConfig, static_shapes: StaticShapes, itemsize: int) -> int:
    """Return the memory that a CTC head saves for the backward pass, and that its loss takes on a padded batch."""
    if not model.has_ctc_head:
        return 0
    frames = int(model.memory_lengths(np.array(static_shapes.tokens.source)))
    outputs, longest = model.ctc_lengths(np.array([static_shapes.tokens.source, static_shapes.max_lengths.source]))
    saved = frames * NUM_BLOCKS * (4 + 2 * EXPANSION) * model.d_model + 2 * outputs * NUM_CLASSES
    # Each padded output has log-probabilities and their gradient, and a forward and a backward variable for each byte
    # and blank of its text. A text is taken to have a byte for every other output.
    padded = static_shapes.samples * longest * 2 * (NUM_CLASSES + longest)
    return int(itemsize * saved + _FP32_BYTES * padded)


def copy_head_bytes(model: ModelConfig, static_shapes: StaticShapes, itemsize: int) -> int:
    """Return the memory that a copy head saves for the backward pass.

    The head scores every (query, key) pair in each bin of its padded batch. With n-gram match features, the
    decoder's cross-attention uses the same bins, and is counted here too.
    """
    max_lengths = static_shapes.max_lengths
    queries = max_lengths.labels + 1  # The Data A prefix takes one position.
    keys = max(max_lengths.source, max_lengths.retokenized)

    bytes_per_pair = 2 * _FP32_BYTES + 2  # A probability, its logarithm, and two boolean masks.
    bytes_per_token = itemsize * model.d_model  # A query or a key.
    if model.has_match_features:
        # The features as booleans and as floats, and one attention bias per head, which all layers share.
        bytes_per_pair += NUM_MATCH_FEATURES + itemsize * (NUM_MATCH_FEATURES + model.nhead)
        # Each layer saves a query and an output, or a key and a value.
        bytes_per_token += 2 * itemsize * model.d_model * model.num_decoder_layers
    return static_shapes.bins * (bytes_per_pair * queries * keys + bytes_per_token * (queries + keys))
