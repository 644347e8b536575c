# GSM8K on 2 CPU cores, for shards made with sentence-transformers/all-MiniLM-L6-v2.
# To resume a run that began with the exact loss, add --train.sampled_rows 0.
data: data/gsm8k
out: runs/gsm8k-cpu
train:
  steps: 1800
  batch_size: 8
  lr: 2.0e-3
  warmup_steps: 40
  infonce_weight: 0
  sampled_rows: 2048
  eval_every: 300
  eval_samples: 64
model:
  d_model: 256
  nhead: 8
  num_decoder_layers: 2
  dim_feedforward: 512
  dropout: 0.0
  head: copy
