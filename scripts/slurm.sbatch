#!/usr/bin/env bash
# With the trainer's environment active:  sbatch --nodes 2 scripts/slurm.sbatch --data /data/coco [more flags]
# Two minutes before the time limit the run saves and the job is requeued; a pre-empted job resumes too.
#SBATCH --job-name=ssd
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
set -uo pipefail

export MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

requeue=
# torchrun passes SIGTERM on to its ranks. scancel signals the step's tasks; a SIGTERM to srun would kill them.
trap 'requeue=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
trap : TERM  # on pre-emption SLURM signals the tasks itself: stay until they have saved

srun --cpu-bind=none bash -c '
    exec torchrun --nnodes "$SLURM_NNODES" --node-rank "$SLURM_NODEID" --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
        --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT" -m ssd.main "$@"
' ssd --save "runs/slurm-$SLURM_JOB_ID" --resume --checkpoint-interval 500 "$@" &
step=$!

# A trapped signal ends a wait early.
while wait "$step"; status=$?; kill -0 "$step" 2> /dev/null; do :; done
if [[ $requeue && $status != 0 ]]; then
    exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
