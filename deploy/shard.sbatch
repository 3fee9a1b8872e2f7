#!/usr/bin/env bash
#SBATCH --job-name=gmdist-shard
#SBATCH --cpus-per-task=1
#SBATCH --mem=4G
#SBATCH --time=04:00:00
# One element of a job array: shard.sbatch SPEC STORE SHARDS. array.sh submits it.
export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK
exec gmdist run "$1" --store "$2" --shard "$SLURM_ARRAY_TASK_ID/$3" --device "${GMDIST_DEVICE:-cpu}"
