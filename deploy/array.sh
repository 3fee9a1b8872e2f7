#!/usr/bin/env bash
# A sweep as a Slurm job array, with no scheduler, and one last job that reduces it.
# usage: deploy/array.sh SPEC STORE SHARDS [SBATCH OPTIONS...]
# For GPUs: GMDIST_DEVICE=auto deploy/array.sh SPEC STORE 8 --gres=gpu:1
set -euo pipefail
spec=$1 store=$2 shards=$3
shift 3
here=$(dirname "$0")

array=$(sbatch --parsable --array="0-$((shards - 1))" "$@" "$here/shard.sbatch" "$spec" "$store" "$shards")
# afterany: the last job also draws whatever a failed shard has left.
sbatch --dependency="afterany:${array%%;*}" "$@" "$here/run.sbatch" "$spec" "$store"
