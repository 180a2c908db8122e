#!/bin/bash
# sbatch --nodes=2 --gpus-per-node=8 cluster/slurm.sbatch recipes/NAME.py [FILE.yaml ...] [key=value ...]
#
# Submit it with the environment active, from a folder that all nodes share. The job saves and goes back into
# the queue shortly before its time limit and when it is pre-empted. After scancel it saves and ends.
#
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

recipe=${1:?name a recipe, as in: sbatch slurm.sbatch recipes/template.py}
shift
# A requeued job keeps its number, and so finds its checkpoint. A run.dir on the command line wins.
run_dir=runs/$(basename "$recipe" .py)/job-$SLURM_JOB_ID
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-100} # seconds to save

out_of_time=false
# Sent this way, TERM reaches the launchers alone. Sent to srun, it would kill all processes at once.
trap 'out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
trap : TERM # SLURM sends it to the launchers too

srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}" \
  torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="${PROCESSES_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}" \
  --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" --rdzv-endpoint="$first_node:$((20000 + SLURM_JOB_ID % 10000))" \
  "$recipe" "run.dir=$run_dir" "$@" &
step=$!

# A trapped signal ends `wait` early, and the processes still have to save.
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
status=$?

# SLURM requeues a job that it pre-empts at once, but not one that ends by itself within its grace time.
if [ "$status" -ne 0 ]; then
  job=$(scontrol show job "$SLURM_JOB_ID")
  if [[ $job == *JobState=RUNNING* ]] && { $out_of_time || [[ $job == *PreemptTime=[0-9]* ]]; }; then
    scontrol requeue "$SLURM_JOB_ID"
  fi
fi
exit "$status"
