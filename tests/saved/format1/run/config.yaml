data: shards
out: run
init_from: null
train:
  steps: 93
  epochs: 3
  batch_size: 4
  micro_tokens: 16384
  lr: 0.01
  warmup_steps: 2
  weight_decay: 0.01
  max_grad_norm: 1.0
  infonce_weight: 0.5
  seed: 0
  log_every: 1
  eval_every: 90
  eval_samples: 512
  save_every: 90
  keep_checkpoints: 3
  read_threads: 2
  compile: null
  timeout: 600
model:
  d_model: 16
  nhead: 2
  num_decoder_layers: 1
  dim_feedforward: 16
  dropout: 0.0
  conditioning: both
  head: copy
y_encoder:
  hidden_dim: 4
  embed_dim: 4
  num_heads: 1
  num_blocks: 1
  dropout: 0.0
  lr_multiplier: 0.05
wandb:
  project: null
