#!/usr/bin/env bash
# Train on several nodes, and go back into the queue on pre-emption or at the time limit.
#   sbatch --nodes 4 scripts/train.slurm model=hydra_large parallel.ep=8
# Submit it with hydralm's environment active, from a folder that every node can see.
# It takes all of each node's memory, and the ranks have the 300 s after Slurm's warning to save in.
#SBATCH --job-name=hydralm
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -uo pipefail

# A trapped signal ends `wait` early.
wait_for() {
  local status
  while wait "$1"; status=$?; kill -0 "$1" 2>/dev/null; do :; done
  return "$status"
}

# torchrun kills its ranks 30 s after a SIGTERM of its own, so the signal goes past it, straight to them.
run_on_node() {
  # For clusters that signal every process of a job. PyTorch 2.11 does not read it.
  TORCH_ELASTIC_SHUTDOWN_TIMEOUT=300 torchrun "$@" &
  trap 'pkill -TERM -P $! || kill -TERM $!' TERM
  wait_for $!
}

stopped=0
stop() {
  stopped=1
  scancel --signal=TERM "$SLURM_JOB_ID"  # to the job's steps, and not to this script
}
trap stop USR1
# On pre-emption Slurm signals the steps and requeues the job itself; after scancel it must stay cancelled.
trap : TERM

nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
# A requeued job keeps its id, so it finds its own run_dir and resumes.
srun bash -c "$(declare -f wait_for run_on_node)"'; run_on_node "$@"' hydralm \
  --nnodes "$SLURM_NNODES" --nproc-per-node "${SLURM_GPUS_ON_NODE:-8}" \
  --rdzv-backend c10d --rdzv-endpoint "${nodes%%$'\n'*}:29500" --rdzv-id "$SLURM_JOB_ID" \
  -m hydralm train "run_dir=runs/slurm-$SLURM_JOB_ID" "$@" &
wait_for $!
status=$?
if [ "$stopped" = 1 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
