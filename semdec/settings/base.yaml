# --config base: a decoder for GPUs. It is scaled from `small`, and its sizes and learning rate are not tuned.
# To train the Y-Encoder too, add --train.infonce_weight 0.1.
train:
  optimizer: muon
  epochs: null  # 3, or more for a CTC head on a small set
  batch_size: 0  # 0 chooses a batch of about 14,000 source and target tokens, for one GPU. Raise it for several
  lr: 2.0e-3
  weight_decay: null  # chosen from the number of epochs
  infonce_weight: 0
  ctc_weight: auto  # a CTC head for sound and for lines of text
  sampled_rows: 8192
  precision: fastest
model:
  block: modern
  head: copy
  layers: all
  d_model: 1024
  nhead: 16
  num_decoder_layers: 4
  dim_feedforward: 3072
  dropout: null  # chosen from the number of epochs
