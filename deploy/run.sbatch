#!/usr/bin/env bash
#SBATCH --job-name=gmdist
#SBATCH --cpus-per-task=2
#SBATCH --mem=4G
#SBATCH --time=04:00:00
# A whole sweep on one node: sbatch deploy/run.sbatch SPEC STORE. It draws what is missing, then reduces.
if [ "${GMDIST_DEVICE:-cpu}" = cuda ]; then
    exec gmdist run "$1" --store "$2" --no-prefect --device cuda --workers 1
fi
exec gmdist run "$1" --store "$2" --no-prefect --workers "$SLURM_CPUS_PER_TASK"
