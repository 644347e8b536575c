# --config small: a decoder for a laptop, tuned on Multi30k to reach a given validation loss soonest.
# To train the Y-Encoder too, add --train.infonce_weight 0.1.
train:
  optimizer: muon
  epochs: null  # 3, or more for a CTC head on a small set
  batch_size: 0  # 0 chooses a batch of about 3,600 source and target tokens
  lr: 6.0e-3
  warmup_steps: 20
  weight_decay: null  # chosen from the number of epochs
  infonce_weight: 0
  ctc_weight: auto  # a CTC head for sound and for lines of text
  sampled_rows: 2048
  precision: fastest
model:
  block: modern
  head: copy
  layers: all
  d_model: 256
  nhead: 4
  num_decoder_layers: 2
  dim_feedforward: 768
  dropout: null  # chosen from the number of epochs
y_encoder:
  hidden_dim: 192
  embed_dim: 384
  num_heads: 4
  num_blocks: 1
  lr_multiplier: 0.3
