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

for part in "${parts[@]}"; do
  echo "== $part"
  case $part in
    tests)
      OMP_NUM_THREADS=2 python -m pytest -q -n 6 --backends cuda,cuda-portable || failed=1
      ;;
    sanitize)
      # The engine's own tests run every kernel, without a server in between.
      for tool in memcheck racecheck; do
        compute-sanitizer --tool $tool --error-exitcode 1 lossd-kernels-test \
          --gtest_filter='*Cuda*' --gtest_brief=1 || failed=1
      done
      ;;
    bench) python -m bench "$@" || failed=1 ;;
    *) echo "gpu_check.sh: the parts are tests, sanitize and bench" >&2 && exit 2 ;;
  esac
done
exit $failed
