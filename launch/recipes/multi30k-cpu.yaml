# Multi30k with the classic block and a Y-Encoder, for shards made with google-t5/t5-small. multi30k.yaml translates better.
# On a CPU without bf16 instructions, add --train.precision fp32.
data: data/multi30k
out: runs/multi30k-cpu
train:
  steps: 2700
  batch_size: 96
  lr: 1.2e-3
  warmup_steps: 200
  infonce_weight: 0.1
  sampled_rows: 2048
  precision: bf16
  eval_every: 500
  eval_samples: 256
model:
  d_model: 256
  nhead: 8
  num_decoder_layers: 3
  dim_feedforward: 768
y_encoder:
  hidden_dim: 192
  embed_dim: 384
  num_heads: 4
  num_blocks: 1
  lr_multiplier: 2
