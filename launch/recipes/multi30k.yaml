# Multi30k, English to German, in half an hour on 2 CPU cores.
# The shards are made with google-t5/t5-small and its prefix. docs/results.md has the commands and the scores.
config: small
data: data/multi30k
out: runs/multi30k
train:
  steps: 3500
  lr: 4.0e-3
  weight_decay: 0.25
  eval_every: 0
model:
  head: tied
  layers: -1  # in a run this long, three layers give the same BLEU and take longer
  num_decoder_layers: 3
  dropout: 0.2
