# A small classic decoder and a Y-Encoder for the shards of `make demo`. They learn its problems in minutes on a CPU.
data: data/demo/shards
out: runs/demo
train:
  steps: 800
  batch_size: 16
  lr: 2.0e-3
  eval_every: 200
  eval_samples: 64
model:
  d_model: 256
  nhead: 8
  dim_feedforward: 512
  dropout: 0.0
y_encoder:
  hidden_dim: 64
  embed_dim: 64
  num_heads: 4
  num_blocks: 1
