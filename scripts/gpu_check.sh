#!/usr/bin/env bash
# usage: gpu_check.sh [tests] [sanitize] [soak] [bench] [-- BENCH_FLAG...]
# Everything that needs a GPU; by default all four parts. Needs lossd's programs on the PATH and a
# Python with lossd, torch, pytest and pytest-xdist, as `./run gpu` arranges.
set -uo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
parts=()
while (($#)) && [[ $1 != -- ]]; do parts+=("$1") && shift; done
(($#)) && shift
((${#parts[@]})) || parts=(tests sanitize soak bench)
failed=0
export XLA_PYTHON_CLIENT_PREALLOCATE=false # Or JAX takes most of the GPU from the other tests.

# Racecheck reports races inside some of cuBLAS's kernels, and fails on them if it is told to leave
# them out. So they are taken out of its report.
racecheck() {
  local report
  report=$(compute-sanitizer --tool racecheck --print-limit 0 lossd-kernels-test \
    --gtest_filter="$1" --gtest_brief=1) || failed=1
  echo "$report"
  grep -q 'RACECHECK SUMMARY' <<<"$report" || failed=1
  [[ -z $(grep -E '^=+ (Error|Warning)' <<<"$report" | grep -v ' at nvjet_') ]] || failed=1
}

for part in "${parts[@]}"; do
  echo "== $part"
  case $part in
    tests)
      pytest=(python -m pytest -q --tb=short --backends cuda,cuda-portable)
      # These need much of the GPU's memory to themselves.
      large=(tests/kernels/test_large_offsets.py tests/operators/test_large_operands.py)
      # These need the build's tools or a package index, and no GPU.
      building=(tests/package tests/docs/test_adding_a_loss.py tests/docs/test_reference.py)
      OMP_NUM_THREADS=1 "${pytest[@]}" -n logical --maxprocesses 12 --dist loadfile \
        "${large[@]/#/--ignore=}" "${building[@]/#/--ignore=}" || failed=1
      "${pytest[@]}" "${large[@]}" || failed=1
      ;;
    sanitize)
      compute-sanitizer --error-exitcode 1 lossd-kernels-test --gtest_filter='Cuda*' --gtest_brief=1 ||
        failed=1
      racecheck 'Cuda*RowKernel*:Cuda*Fused*:Cuda*Split*:Cuda*Rough*:Cuda*Replay*:Cuda*OtherSources*:Cuda*Classes*'
      # The sanitizer keeps Python's frames alive, and a graph cannot capture without PyTorch's cache.
      # It also takes the GIL inside CUDA's calls, and hangs where several threads make them.
      PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --kernel-name kns=lossd --error-exitcode 1 \
        python -m pytest -q tests/operators/test_{divergences,cross_entropy,layers}.py \
        tests/engine/test_borrowing.py -k "cuda and not (held or inference or graph or threads)" ||
        failed=1
      ;;
    soak) python -m tests.faults.soak --device cuda --seconds 40 || failed=1 ;;
    bench)
      python -m bench "$@" || failed=1
      for other in across step curve teacher teacher_states shares operators operators.served; do
        python -m bench.$other || failed=1
      done
      ;;
    *) echo "gpu_check.sh: the parts are tests, sanitize, soak and bench" >&2 && exit 2 ;;
  esac
done
exit $failed
