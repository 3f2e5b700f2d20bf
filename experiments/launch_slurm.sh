#!/usr/bin/env bash
# Submits a training job with one process for each GPU, in the environment that is active here.
#
#   experiments/launch_slurm.sh [--dry_run] NODES GPUS_A_NODE --config=NAME --workdir=DIR [FLAG ...]
#
# SBATCH_PARTITION, SBATCH_TIMELIMIT and Slurm's other variables apply, and CPUS_A_GPU (8).
set -euo pipefail

run=(exec)
if [ "${1:-}" = --dry_run ]; then
  run=(printf '%q ')
  shift
fi
if [ $# -lt 3 ] || ! [[ $1 =~ ^[1-9][0-9]*$ && $2 =~ ^[1-9][0-9]*$ ]]; then
  sed -n '4s/^# */Usage: /p' "$0" >&2
  exit 2
fi
nodes=$1 gpus=$2 cpus=${CPUS_A_GPU:-8}
shift 2

# The job's script is read by sh, which lacks some of bash's quotes.
command="srun --cpus-per-task=$cpus"
for word in "${PYTHON:-python3}" -m srwm_smt train --distributed "$@"; do
  command+=" '${word//\'/\'\\\'\'}'"
done
# SIGTERM comes two minutes before the time limit, so that the run saves.
"${run[@]}" sbatch --job-name=srwm-smt "--nodes=$nodes" "--ntasks-per-node=$gpus" \
  "--gpus-per-node=$gpus" "--cpus-per-task=$cpus" --requeue --signal=TERM@120 --open-mode=append \
  "--wrap=$command"
echo
