# MAWPS and ASDiv-A, problem to equation, for shards made with FacebookAI/roberta-base and --layer 8.
# docs/results.md has the commands and the scores.
config: small
data: data/word-problems/shards
out: runs/word-problems
train:
  epochs: 20
  batch_size: 32
  lr: 2.0e-3
  weight_decay: 0.3
  sampled_rows: 256
  eval_every: 0
model:
  head: tied
  dropout: 0.1
