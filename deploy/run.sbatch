#!/usr/bin/env bash
#SBATCH --job-name=gmdist
#SBATCH --cpus-per-task=2
#SBATCH --mem=4G
#SBATCH --time=04:00:00
# A whole sweep on one node: sbatch deploy/run.sbatch SPEC STORE. It draws what is missing, then reduces.
# For GPUs: GMDIST_DEVICE=auto sbatch --gres=gpu:4 deploy/run.sbatch SPEC STORE
cores=$SLURM_CPUS_PER_TASK cards=${SLURM_GPUS_ON_NODE:-0}
exec gmdist run "$1" --store "$2" --no-prefect --device "${GMDIST_DEVICE:-cpu}" --workers $((cores > cards ? cores : cards))
