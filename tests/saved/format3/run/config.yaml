data: shards
out: run
init_from: null
train:
  steps: 6
  epochs: 3
  batch_size: 2
  micro_tokens: 16384
  lr: 0.01
  optimizer: adamw
  warmup_steps: 50
  weight_decay: 0.01
  max_grad_norm: 1.0
  infonce_weight: 0.0
  seed: 0
  sampled_rows: 0
  precision: auto
  log_every: 1
  eval_every: 500
  eval_samples: 512
  patience: null
  save_every: 1
  keep_checkpoints: 9
  read_threads: 2
  compile: null
  graphs: null
  timeout: 600
model:
  d_model: 4
  nhead: 1
  num_decoder_layers: 1
  dim_feedforward: 4
  dropout: 0.0
  conditioning: a_spread
  head: tied
  block: classic
y_encoder:
  hidden_dim: 768
  embed_dim: 1536
  num_heads: 12
  num_blocks: 6
  dropout: 0.1
  lr_multiplier: 0.05
wandb:
  project: null
mix: null
