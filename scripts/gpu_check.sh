#!/usr/bin/env bash
# usage: gpu_check.sh [tests] [sanitize] [bench] [-- BENCH_FLAG...]
# Everything that needs a GPU; by default all three parts. Needs lossd's programs on the PATH and a
# Python with lossd, torch, pytest and pytest-xdist, as `./run gpu` arranges.
set -uo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
parts=()
while (($#)) && [[ $1 != -- ]]; do parts+=("$1") && shift; done
(($#)) && shift
((${#parts[@]})) || parts=(tests sanitize bench)
failed=0

sanitize() {
  compute-sanitizer --tool "$1" --error-exitcode 1 lossd-kernels-test --gtest_filter="$2" \
    --gtest_brief=1 || failed=1
}

for part in "${parts[@]}"; do
  echo "== $part"
  case $part in
    tests)
      pytest=(python -m pytest -q --tb=short --backends cuda,cuda-portable)
      large=tests/kernels/test_large_offsets.py # It needs much of the GPU's memory to itself.
      OMP_NUM_THREADS=1 "${pytest[@]}" -n logical --maxprocesses 10 --ignore $large || failed=1
      "${pytest[@]}" $large || failed=1
      ;;
    sanitize)
      sanitize memcheck 'Cuda*'
      # Only the row kernels use shared memory, and racecheck reports races inside cuBLAS's own.
      sanitize racecheck 'Cuda*RowKernel*'
      ;;
    bench) python -m bench "$@" || failed=1 ;;
    *) echo "gpu_check.sh: the parts are tests, sanitize and bench" >&2 && exit 2 ;;
  esac
done
exit $failed
