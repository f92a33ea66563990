#!/usr/bin/env bash
# NVIDIA's COCO runs: coco.sh GPUS_PER_NODE COCO_FOLDER RUN_FOLDER [more flags]
# For several nodes, run it on each, with NODES, NODE_RANK and MASTER_ADDR set. Run it again to resume.
set -euo pipefail
usage="usage: coco.sh GPUS_PER_NODE COCO_FOLDER RUN_FOLDER [more flags]"
gpus=${1:?$usage} data=${2:?$usage} save=${3:?$usage} nodes=${NODES:-1}
shift 3
# NVIDIA's batches on A100s: 256 on one GPU, and 1024 over eight. More GPUs share the 1024.
batch=$((gpus * nodes > 4 ? 1024 / (gpus * nodes) : 256))
exec torchrun --nproc-per-node "$gpus" --nnodes "$nodes" --node-rank "${NODE_RANK:-0}" \
    --master-addr "${MASTER_ADDR:-127.0.0.1}" --master-port "${MASTER_PORT:-29500}" \
    -m ssd.main --recipe reference --backbone resnet50 --warmup 300 --batch-size "$batch" \
    --data "$data" --save "$save" --resume "$@"
