data: shards
out: new
init_from: null
train:
  steps: 24
  epochs: 3
  batch_size: 4
  micro_tokens: 16384
  lr: 0.006
  optimizer: muon
  warmup_steps: 2
  weight_decay: 0.05
  max_grad_norm: 1.0
  infonce_weight: 0.0
  seed: 0
  sampled_rows: 0
  precision: fp32
  log_every: 1
  eval_every: 500
  eval_samples: 512
  patience: null
  save_every: 2
  keep_checkpoints: 99
  read_threads: 2
  compile: null
  timeout: 600
model:
  d_model: 8
  nhead: 2
  num_decoder_layers: 1
  dim_feedforward: 8
  dropout: 0.0
  conditioning: both
  head: copy
  block: modern
y_encoder:
  hidden_dim: 192
  embed_dim: 384
  num_heads: 4
  num_blocks: 1
  dropout: 0.1
  lr_multiplier: 0.3
wandb:
  project: null
mix: null
