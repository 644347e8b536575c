# MAWPS and ASDiv-A, problem to equation, for shards made with FacebookAI/roberta-base and --layer 8.
# docs/results.md has its scores, in fp32.
data: data/word-problems/shards
out: runs/word-problems
train:
  epochs: 20
  batch_size: 32
  lr: 3.0e-4
  warmup_steps: 100
  infonce_weight: 0
  sampled_rows: 256
  precision: fastest
  eval_every: 0
model:
  d_model: 256
  nhead: 8
  num_decoder_layers: 2
  dim_feedforward: 512
