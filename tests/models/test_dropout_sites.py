"""Where dropout is applied in a training step. Fixed factors replace the masks, in our model and in the plain one."""

import numpy as np
import pytest
import torch
from torch import nn

from semdec.batches.reader import BatchReader
from semdec.cluster.world import World
from semdec.frozen.vocabulary import read_embedding_matrix
from semdec.models.dropout import Masks
from semdec.models.joint import JointModel
from semdec.settings.run import Config, ModelConfig, YEncoderConfig
from semdec.settings.schema import to_record
from semdec.shards.manifest import Manifest
from semdec.shards.split import Split
from tests.counting import Operations
from tests.oracle.model import plain_model
from tests.oracle.step import plain_losses, read_split
from tests.support import BLOCKS


def factors(width, rate=0.2):
    return torch.linspace(rate, 2, width)


class Scale(nn.Module):
    def forward(self, x):
        return x * factors(x.shape[-1])


def scale_heads(attention):
    """Scale each head's output, which is equivalent to scaling its attention weights."""
    attention.out_proj.weight.data *= factors(attention.num_heads).repeat_interleave(attention.head_dim)


def scale_inside_layers(plain):
    for layer in plain.decoder.layers:
        for name, child in layer.named_children():
            if isinstance(child, nn.Dropout):
                setattr(layer, name, Scale())
            elif isinstance(child, nn.MultiheadAttention):
                scale_heads(child)


def scale_around_layers(plain):
    plain.proj_b.register_forward_pre_hook(lambda _, x: Scale()(*x))
    plain.dec_embed_proj.register_forward_hook(lambda _, __, x: Scale()(x) * factors(1, 0.1))
    plain.decoder.register_forward_hook(lambda _, __, x: Scale()(x))


@pytest.mark.parametrize("block", BLOCKS)
def test_masks_land_where_the_plain_model_has_them_and_nothing_is_drawn(shards, block, monkeypatch):
    config = Config(model=ModelConfig(32, 4, 2, 40, 0.2, block=block), y_encoder=YEncoderConfig(24, 20, 2, 2, 0.2))
    manifest = Manifest.read(shards)
    split, table = Split(shards, manifest, "train"), read_embedding_matrix(shards, manifest)
    batch = BatchReader(split, config.model, config.aligner, config.train, World(0, 1, torch.device("cpu"))).read(
        split.entries(np.arange(6)), step=1
    )
    torch.manual_seed(0)
    model = JointModel(config.model, config.aligner, manifest.encoder.shape, 2048)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    if model.decoder.prior:
        model.decoder.prior.set_counts(torch.arange(len(table)))
    monkeypatch.setattr(Masks, "_next_mask", lambda _, rate, width: factors(width, rate)[None])
    with Operations() as seen:
        micro = batch.packed_batches[0].unpack(model.mask_bank(table), torch.tensor([0, 1]))
        losses, pairs, _ = model(micro, model.decoder.head(table, 0))
    assert not [op for op in seen.counts if "bernoulli" in op.__name__]

    plain = plain_model(config, to_record(manifest.encoder.shape))
    plain.load_state_dict({k: x for k, x in (model.weights() | model.constants()).items() if "standard" not in k})
    (scale_inside_layers if block == "classic" else scale_around_layers)(plain)
    for weight in (plain.y_encoder.token_embed.weight, plain.y_encoder.pos_embed):
        weight.data *= factors(24)
    for layer in plain.y_encoder.blocks:
        layer.dropout1 = layer.dropout2 = Scale()
        scale_heads(layer.self_attn)
    samples = read_split(shards, "train")
    expected = plain_losses(plain, [samples[row] for row in batch.batch_indices[0]], table)
    torch.testing.assert_close(losses["ce"].mean(), expected["ce"], rtol=1e-5, atol=0)
    torch.testing.assert_close(pairs, torch.stack(expected["pairs"], 1), rtol=0, atol=1e-5)
