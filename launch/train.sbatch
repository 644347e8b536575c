#!/usr/bin/env bash
# Train on SLURM, one task per GPU. From the checkout, in the activated environment:
#
#   sbatch --nodes=2 --gres=gpu:8 --ntasks-per-node=8 --time=4:00:00 launch/train.sbatch --out runs/mine
#
# Flags before the script's name go to sbatch, and override those below. Flags after it go to `semdec train`.
# Ask for GPUs with --gres: the --gpus flags do not replace the line below.
#SBATCH --job-name=semdec
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=4
#SBATCH --signal=USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

[[ " $* " =~ \ --deepspeed(_config)?[\ =] ]] || set -- --deepspeed ds_configs/zero2.json "$@"

# Without a task count, Slurm allocates one task's CPUs on each node, and the ranks share them.
tasks=()
if [[ -z ${SLURM_NTASKS:-}${SLURM_NTASKS_PER_NODE:-} ]] && ((${SLURM_GPUS_ON_NODE:-1} > 1)); then
  tasks=(--overcommit --ntasks-per-node="$SLURM_GPUS_ON_NODE")
  echo "$SLURM_GPUS_ON_NODE ranks share $SLURM_CPUS_ON_NODE CPUs. For more, give sbatch ${tasks[1]}." >&2
else
  export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK  # in Slurm 22.05, srun does not inherit it
fi

# The ranks get USR1 (time limit) and TERM (cancellation) from Slurm. This shell must survive both, to read their status.
trap 'kill -USR1 "$srun"' USR1
trap : TERM
# If a rank fails without the others noticing, --wait ends them 30 s later.
srun "${tasks[@]}" --wait=30 python launch/train.py "$@" &
srun=$!
while kill -0 "$srun" 2>/dev/null; do wait "$srun"; done  # a trapped signal ends a wait early
wait "$srun"
status=$?

# Preemption and scancel both send TERM. Only a preempted job is still running, and has a PreemptTime.
preempted() { [[ $(scontrol show job --oneliner "$SLURM_JOB_ID") =~ JobState=RUNNING.*PreemptTime=[0-9] ]]; }

# 128 + USR1: the checkpoint is complete, and nobody has cancelled the job.
if ((status == 138)) || { ((status)) && preempted; }; then
  exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
