# Reconstruct Multi30k's English from all-MiniLM-L6-v2's vectors, in half an hour on 2 CPU cores.
# docs/features.md has the commands and the scores.
config: small
data: data/invert
out: runs/invert
train:
  steps: 2900
  batch_size: 128
  lr: 4.0e-3
  weight_decay: 0.15
  eval_every: 0
model:
  num_decoder_layers: 3
  dropout: 0.1
