#!/usr/bin/env bash
# Runs one training command on every host of a TPU slice, on which srwm_smt is installed.
#
#   experiments/launch_tpu.sh [--dry_run] TPU_NAME ZONE --config=NAME --workdir=gs://... [FLAG ...]
#
# The command lasts as long as the training. After a preemption, run it again.
set -euo pipefail

run=(exec)
if [ "${1:-}" = --dry_run ]; then
  run=(printf '%q ')
  shift
fi
if [ $# -lt 3 ]; then
  sed -n '4s/^# */Usage: /p' "$0" >&2
  exit 2
fi
name=$1 zone=$2
shift 2

# A shell on each host reads the flags again.
command=$(printf '%q ' "${PYTHON:-python3}" -m srwm_smt train --distributed "$@")
"${run[@]}" gcloud compute tpus tpu-vm ssh "$name" "--zone=$zone" --worker=all "--command=$command"
echo
