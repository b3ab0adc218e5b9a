#!/usr/bin/env bash
# Train a profile as a Slurm job array, then draw one set of tables:
#
#   export GMBM_HOME=/shared/gmbm GMBM_DATA=/shared/datasets PROFILE=paper
#   shards=$(sbatch --parsable --gpus=1 --array=0-7 docs/slurm.sh)
#   sbatch --dependency=afterok:$shards docs/slurm.sh
#
# The last job only draws, so it asks for no GPU.
# A job that was cut off resumes when it is sent again. Arguments go to `gmbm reproduce` or, with
# COMMAND=compare, to `gmbm compare`.
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=24:00:00
#SBATCH --requeue
set -euo pipefail
: "${GMBM_HOME:?must name a folder that every job can write to}"

if [[ -n ${SLURM_ARRAY_TASK_ID:-} ]]; then
  # To send some shards again, give the first count in SHARDS.
  step=(--shard "$SLURM_ARRAY_TASK_ID/${SHARDS:-$SLURM_ARRAY_TASK_COUNT}")
else
  step=(--no-train)
fi
exec python -m gmbm_utils "${COMMAND:-reproduce}" --profile "${PROFILE:-paper}" "${step[@]}" "$@"
