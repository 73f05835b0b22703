#!/usr/bin/env bash
# Train on several nodes, and go back into the queue on pre-emption or at the time limit.
#   sbatch --nodes 4 scripts/train.slurm model=hydra_large parallel.ep=8 parallel.shard=node
# Submit it with hydralm's environment active, from a folder that every node can see.
#SBATCH --job-name=hydralm
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -uo pipefail

nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")

stopped=0
stop() {
  stopped=1
  # To the job's steps and not this script. torchrun hands SIGTERM on, and the ranks save and exit.
  scancel --signal=TERM "$SLURM_JOB_ID"
}
trap stop USR1
# On pre-emption Slurm signals the ranks and requeues the job itself; after scancel it must stay cancelled.
trap : TERM

# A requeued job keeps its id, so it finds its own run_dir and resumes.
srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "${SLURM_GPUS_ON_NODE:-8}" \
  --rdzv-backend c10d --rdzv-endpoint "${nodes%%$'\n'*}:29500" --rdzv-id "$SLURM_JOB_ID" \
  -m hydralm train "run_dir=runs/slurm-$SLURM_JOB_ID" "$@" &
training=$!

# A trapped signal ends `wait` early.
while wait "$training"; status=$?; kill -0 "$training" 2>/dev/null; do :; done
if [ "$stopped" = 1 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
