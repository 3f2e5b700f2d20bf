#!/usr/bin/env bash
# Runs one training command on every host of a TPU slice, on which srwm_smt is installed.
#
#   experiments/launch_tpu.sh [--dry_run] TPU_NAME ZONE --config=NAME --workdir=gs://... [FLAG ...]
#
# This shows the output until the training ends, and the training outlives it. Each host keeps
# ~/srwm-smt.log and ~/srwm-smt.pid. After a preemption, run it again.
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
train=$(printf '%q ' "${PYTHON:-python3}" -m srwm_smt train --distributed "$@")
# The training holds a lock on its log, since gcloud repeats a command whose connection breaks.
command='exec 9>>~/srwm-smt.log
flock -n 9 || { echo "This host is training already. See ~/srwm-smt.log." >&2; exit 1; }
shown=$(wc -c <~/srwm-smt.log)
nohup setsid '$train'</dev/null >&9 2>&9 &
exec 9>&-
echo $! >~/srwm-smt.pid
tail -c +$((shown + 1)) -f -s 0.2 --pid=$! ~/srwm-smt.log
wait $!'
"${run[@]}" gcloud compute tpus tpu-vm ssh "$name" "--zone=$zone" --worker=all "--command=$command"
echo
