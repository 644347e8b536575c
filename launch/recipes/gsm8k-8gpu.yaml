# UNTESTED: a starting point for GSM8K on 8 GPUs, with the default encoder and the default sizes. Nothing here is tuned.
#
#   semdec-prep build train.jsonl --columns.problem question --columns.solution answer --val_fraction 0.04 \
#       --trust_remote_code --out data/gsm8k-lite
#   sbatch --gres=gpu:8 --ntasks-per-node=8 launch/train.sbatch --config launch/recipes/gsm8k-8gpu.yaml
#
# GSM8K is too small to keep 8 GPUs busy, and will be overfitted: score the run with `semdec eval --best`.
data: data/gsm8k-lite
out: runs/gsm8k-8gpu
train:
  epochs: 30
  batch_size: 256
  lr: 5.0e-4
  sampled_rows: 8192
  eval_every: 25
  save_every: 100
