#!/usr/bin/env bash
# usage: check.sh BIN_FOLDER PYTHON ROOT
#
# Checks the CUDA back end against the CPU, trains briefly in one process and in two, and times it
# alone and against PyTorch. PYTHON has torch, and ROOT holds bench/peers. The steps' time limits add
# up to under ten minutes, so a deadlock on the GPU ends as a failure.
set -uo pipefail

usage="usage: check.sh BIN_FOLDER PYTHON ROOT"
bin=${1:?$usage}
python=${2:?$usage}
root=${3:?$usage}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
verdicts=()
status=0

# step TITLE SECONDS COMMAND...: returns the command's status and keeps its output in $scratch/log.
step() {
  printf '\n== %s\n' "$1"
  timeout --foreground --kill-after=5 "$2" "${@:3}" 2>&1 | tee "$scratch/log"
}

# judge TITLE STATUS
judge() {
  case $2 in
    0) verdicts+=("passed:  $1") ;;
    124) fail "$1 (out of time)" ;;
    *) fail "$1 (exit status $2)" ;;
  esac
}

fail() {
  verdicts+=("FAILED:  $1")
  status=1
}

check_tests() {
  local all_skipped=77 result
  step tests 160 "$bin/millrace-gpu-tests"
  result=$?
  if ((result != all_skipped)); then
    judge "tests, $(grep -c '^\[       OK \]' "$scratch/log") cases passed and \
$(grep -c '^\[  SKIPPED \].* ms)$' "$scratch/log") skipped" $result
  elif [[ -n $cards ]]; then
    fail "tests (there is a GPU, yet every test skipped itself; their reasons are above)"
  else
    verdicts+=("skipped: tests (no GPU)")
  fi
}

check_timings() {
  local result
  step timings 100 "$bin/millrace-bench" --benchmark_filter=gpu/
  result=$?
  # Google Benchmark exits 0 in both of these cases.
  if grep -qE 'ERROR OCCURRED|Failed to match' "$scratch/log"; then
    fail "timings (a benchmark reported an error, or there is none)"
  else
    judge timings $result
  fi
}

# A missed target is a finding, and no failure of the check.
check_peers() {
  local result
  step "comparison with PyTorch" 135 env PYTHONPATH="$root" "$python" -m bench.peers \
    --device cuda --workloads resnet50-b1-224px --peers eager,cuda-graphs --turns 3 --seconds 1 \
    --program "$bin/millrace-speedup" --cache "$scratch/peers"
  result=$?
  judge "comparison with PyTorch, $(grep -c ': met' "$scratch/log") targets met and \
$(grep -c ': MISSED' "$scratch/log") missed" $result
}

check_training() {
  local data=()
  if [[ -n ${MILLRACE_DATA:-} ]]; then
    data=(--data "$MILLRACE_DATA" --samples 8000 --test-samples 2000 --normalize)
  fi
  step training 60 "$bin/millrace-compare" --devices cuda --stages 4 "${data[@]}" \
    --out "$scratch/run"
  judge training $?
}

check_processes() {
  step "two processes over NCCL" 90 "$python" "$(dirname "$0")/two_processes.py" \
    "$bin/millrace-compare" cuda "$(wc -l <<<"$cards")"
  judge "two processes over NCCL" $?
}

cards=$(nvidia-smi --query-gpu=name,memory.total,driver_version --format=csv,noheader 2>/dev/null) ||
  cards=
if [[ -z $cards && -e /dev/nvidiactl ]]; then
  cards="an NVIDIA device that nvidia-smi does not name"
fi
echo "GPUs: ${cards:-none}"
"$bin/millrace-compare" --version || exit

check_tests
if [[ -n $cards ]]; then
  check_timings
  check_training
  check_processes
  check_peers
else
  verdicts+=("skipped: timings (no GPU)" "skipped: training (no GPU)")
  verdicts+=("skipped: two processes over NCCL (no GPU)" "skipped: comparison with PyTorch (no GPU)")
fi

printf '\n== gpu-check took %d s. GPUs: %s\n' $SECONDS "${cards:-none}"
printf '%s\n' "${verdicts[@]}"
exit $status
