# A few minutes of GSM8K on a CPU, to compare arms. For shards made with sentence-transformers/all-MiniLM-L6-v2.
# Its loss is exact, because an untied head cannot be sampled. For other arms, --train.sampled_rows 2048 is faster.
train:
  steps: 200
  batch_size: 16
  lr: 2.0e-3
  warmup_steps: 20
  infonce_weight: 0
  eval_every: 50
  eval_samples: 64
model:
  d_model: 256
  nhead: 8
  dim_feedforward: 512
  dropout: 0.0
y_encoder:  # for the arms that set an InfoNCE weight
  hidden_dim: 128
  embed_dim: 128
  num_heads: 4
  num_blocks: 2
  dropout: 0.0
