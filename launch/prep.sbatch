#!/usr/bin/env bash
# Spread one build over a SLURM array. From the checkout, in the activated environment:
#
#   sbatch --array=0-15 launch/prep.sbatch corpus/*.jsonl --out data/shards
#
# Flags after the script's name go to `semdec-prep build`. The last task to finish writes the manifest.
# If some tasks fail, submit the same flags again, with an array of any size.
#SBATCH --job-name=semdec-prep
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=4
#SBATCH --requeue
#SBATCH --open-mode=append

worker=$(((${SLURM_ARRAY_TASK_ID:-0} - ${SLURM_ARRAY_TASK_MIN:-0}) / ${SLURM_ARRAY_TASK_STEP:-1}))
exec semdec-prep build --worker "$worker" --workers "${SLURM_ARRAY_TASK_COUNT:-1}" "$@"
