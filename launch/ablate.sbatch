#!/usr/bin/env bash
# Spread an ablation over a SLURM array, one GPU per run. From the checkout, in the activated environment:
#
#   sbatch --array=0-5 launch/ablate.sbatch --out runs/ablation --vary model.conditioning=both,none --vary train.seed=0,1,2
#
# Flags after the script's name go to `semdec ablate`. The last task to finish writes the comparison.
#SBATCH --job-name=semdec-ablate
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=4
#SBATCH --signal=USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

worker=$(((${SLURM_ARRAY_TASK_ID:-0} - ${SLURM_ARRAY_TASK_MIN:-0}) / ${SLURM_ARRAY_TASK_STEP:-1}))
trap : TERM USR1  # the task gets these signals too, and this shell must survive to read its exit status
srun --ntasks=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" semdec ablate --worker "$worker" --workers "${SLURM_ARRAY_TASK_COUNT:-1}" "$@"
status=$?
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
preempted() { [[ $(scontrol show job --oneliner "$job") =~ JobState=RUNNING.*PreemptTime=[0-9] ]]; }
if ((status == 138)) || { ((status)) && preempted; }; then  # 128 + USR1: saved before the time limit
  exec scontrol requeue "$job"
fi
exit "$status"
