"""A tiny remote-code model with Semantic-Lite-2's interface and habits.

It has `backbone.embedding`, a causal backbone that builds a cache unless told not to, no position limit, dropout,
a table with more rows than the tokenizer, and it returns Data A as a bare fp16 tensor.
"""

import torch
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPast


class TinyLiteConfig(PretrainedConfig):
    model_type = "tiny_lite"

    def __init__(self, vocab_size=400, hidden_size=48, sentence_size=12, **others):
        super().__init__(**others)
        self.vocab_size, self.hidden_size, self.sentence_size = vocab_size, hidden_size, sentence_size


class Backbone(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        self.mix = nn.Linear(2 * config.hidden_size, config.hidden_size)
        self.dropout = nn.Dropout(0.5)
        self.micro_batches = self.caches = 0

    def forward(self, input_ids, attention_mask, use_cache=True):
        self.micro_batches += 1
        self.caches += use_cache
        x = self.embedding(input_ids) * attention_mask[..., None]
        so_far = x.cumsum(1) / attention_mask.cumsum(1).clamp(min=1)[..., None]
        return BaseModelOutputWithPast(last_hidden_state=self.dropout(5 * self.mix(20 * torch.cat([x, so_far], -1))))


class TinyLite(PreTrainedModel):
    config_class = TinyLiteConfig

    def __init__(self, config):
        super().__init__(config)
        self.backbone = Backbone(config)
        self.head = nn.Linear(config.hidden_size, config.sentence_size)
        self.post_init()

    def _init_weights(self, module):
        if isinstance(module, nn.Embedding):
            nn.init.normal_(module.weight, std=0.06)

    def forward(self, input_ids, attention_mask):
        tokens = self.backbone(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        return nn.functional.normalize(self.head((tokens * attention_mask[..., None]).sum(1)), dim=-1).half()
