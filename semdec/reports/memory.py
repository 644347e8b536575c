"""What a run allocates on each GPU, by arithmetic on its fixed sizes."""

from semdec.batches.static_shapes import StaticShapes
from semdec.models.copying import MATCH_FEATURES
from semdec.models.flops import Flops
from semdec.models.head import CHUNK_LOGITS
from semdec.settings.run import ModelConfig


def weights_bytes(run: Flops, parameters: int, item: int, ranks: int) -> int:
    """The table, the weights, their gradients and the optimizer's state. `item` is the bytes of a number."""
    shape = run.shape
    rows, width = run.train.head_rows(shape.table_rows), shape.table.width
    drawn = rows * width if rows < shape.table_rows else 0
    table = shape.table_rows * width + drawn + rows * run.model.d_model  # whole, sampled and folded
    sharded = 4 * parameters // ranks  # weights, two moments and the gradient, all in fp32
    # The weights, a micro-batch's gradient in parts, joined and as ZeRO takes it, and the rank's sum in fp32.
    return item * (table + 4 * parameters) + 4 * (sharded + parameters)


def micro_batch_bytes(run: Flops, static_shapes: StaticShapes, item: int) -> int:
    """Roughly what a micro-batch holds: a chunk of logits, and what it keeps for its backward pass."""
    model, y, shape = run.model, run.y, run.shape
    sources, targets, answers, spellings = static_shapes.rows
    target = 4 * shape.table.width + model.num_decoder_layers * (20 * model.d_model + 3 * model.dim_feedforward)
    source = 2 * shape.b.width + (4 * model.num_decoder_layers + 5) * model.d_model if model.uses_b else 0
    answer = 20 * y.hidden_dim * y.num_blocks if y else 0
    logits = 2 * min(CHUNK_LOGITS, run.train.head_rows(shape.table_rows) * targets)
    numbers = logits + target * targets + source * max(sources, spellings) + answer * answers
    return item * numbers + copying_bytes(model, static_shapes, item)


def copying_bytes(model: ModelConfig, static_shapes: StaticShapes, item: int) -> int:
    """What a copy head keeps of its bins for the backward pass, and with spans the attention to the problem too."""
    places, tokens = static_shapes.longest[1] + 1, max(static_shapes.longest[0], static_shapes.longest[3])
    cell = 10  # the shares and their logarithms in fp32, and two masks
    row = item * model.d_model  # a query or a key
    if model.has_match_features:
        cell += MATCH_FEATURES + item * (MATCH_FEATURES + model.nhead)  # all layers have the same bias
        row += 2 * item * model.d_model * model.num_decoder_layers  # a query and an output, or a key and a value
    return static_shapes.bins * (cell * places * tokens + row * (places + tokens))
