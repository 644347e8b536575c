"""The decoder's layers at one new position, over cached keys and values. Both searches run the decoder through this.

Shapes use N for searches, W for beams per search, T for cached positions, S for the padded length of the memory, and
D for the channels per attention head.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from semdec.models.attention import Attend, with_rope
from semdec.models.decoder import Decoder


def memory_keys_and_values(decoder: Decoder, memory: Tensor, memory_indices: Tensor) -> Tensor:
    """Return the cross-attention keys and values of each layer in turn, (N, 2 * layers, heads, S, D).

    `memory_indices` (N, S) gives the index in the packed `memory` of each padded position.
    """
    projections: list[Tensor] = []
    for layer in decoder.layers:
        projections.extend(layer.multihead_attn.keys_and_values(memory))
    return torch.stack([x[memory_indices].transpose(1, 2) for x in projections], 1)


def run_cached_layers(
    decoder: Decoder,
    x: Tensor,
    *,
    positions: Tensor,
    kv_cache: Tensor,
    cache_index: Tensor,
    is_in_history: Tensor,
    memory_kv: Tensor,
    cross_attention: Attend,
) -> Tensor:
    """Return the hidden states for the embeddings x (N * W, d_model), whose rotary `positions` are (N * W,) or (1,).

    Their keys and values are written to `kv_cache` (N, 2 * layers, heads, T, W, D), at `cache_index` (1,) along T.
    `is_in_history` (N, W, T, W) says which cached entries each beam attends to.
    """
    history_bias = mask_to_bias(is_in_history.flatten(2), like=x)[:, None]
    rope = decoder.rope(positions)

    def self_attention(key_cache: Tensor, value_cache: Tensor) -> Attend:
        def store_and_attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            key_cache.index_copy_(2, cache_index, _group_by_search(k, len(kv_cache))[:, :, None])
            value_cache.index_copy_(2, cache_index, _group_by_search(v, len(kv_cache))[:, :, None])
            return attend_by_search(q, key_cache.flatten(2, 3), value_cache.flatten(2, 3), history_bias)

        return with_rope(store_and_attend, rope)

    for index, layer in enumerate(decoder.layers):
        x = layer(x, self_attention(*_layer_kv(kv_cache, index)), cross_attention, _layer_kv(memory_kv, index))
    return decoder.output_norm(x)


def attend_by_search(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """Attend from each beam's query (N * W, heads, D) to its search's keys and values (N, heads, length, D)."""
    return F.scaled_dot_product_attention(_group_by_search(q, len(k)), k, v, bias).transpose(1, 2).flatten(0, 1)


def mask_to_bias(mask: Tensor, like: Tensor) -> Tensor:
    """Turn a boolean mask into an additive attention bias, which is 0 where the mask is True and -inf elsewhere."""
    return torch.where(mask, like.new_zeros(()), -torch.inf)


def _group_by_search(x: Tensor, num_searches: int) -> Tensor:
    """Reshape (N * W, heads, D) to (N, heads, W, D), so that a search's beams are W queries over the same keys."""
    return x.unflatten(0, (num_searches, -1)).transpose(1, 2)


def _layer_kv(kv: Tensor, layer_index: int) -> tuple[Tensor, Tensor]:
    """Return views of one layer's keys and values in a tensor (N, 2 * layers, ...)."""
    return kv[:, 2 * layer_index], kv[:, 2 * layer_index + 1]
