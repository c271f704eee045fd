#!/usr/bin/env bash
# usage: sanitize.sh [FUZZ_SECONDS]
# The server under AddressSanitizer and UndefinedBehaviorSanitizer, on the CPU: first the tests of
# faults and of the protocol, and then the fuzzer, by default for 20 seconds.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source scripts/setup.sh
seconds=${1:-20}
[[ $seconds =~ ^[1-9][0-9]*$ ]] || die "FUZZ_SECONDS must be a whole number above 0"
folder=$PWD/build/asan

# libFuzzer needs Clang, which takes from GCC its system headers, its mangling of Abseil's names and
# its OpenMP library. With that library Clang leaves our own loops serial.
need_cpp_env
flags="--sysroot=$cpp_env/$(uname -m)-conda-linux-gnu/sysroot -idirafter $(g++ -print-file-name=include)"
build build/asan lossd-fuzz -DLOSSD_CUDA=OFF -DLOSSD_SANITIZE=address,undefined,fuzzer-no-link \
  -DCMAKE_CXX_COMPILER="$cpp_env/bin/clang++-22" -DCMAKE_CXX_FLAGS="$flags -fclang-abi-compat=17" \
  -DOpenMP_CXX_FLAGS=-fopenmp=libgomp -DOpenMP_CXX_LIB_NAMES=gomp \
  -DOpenMP_gomp_LIBRARY="$cpp_env/lib/libgomp.so"
need_python_env

# The libraries are not instrumented, so memory that their headers poison would stay poisoned.
export ASAN_OPTIONS=allow_user_poisoning=0:detect_container_overflow=0:allow_addr2line=1
ASAN_OPTIONS+=:allocator_may_return_null=1 # As malloc does under the tests' cap on memory.
export UBSAN_OPTIONS=print_stacktrace=1
export OMP_NUM_THREADS=1

# A report is a file, so that it counts even if no test notices that its server has ended.
rm -rf "$folder/reports"
mkdir -p "$folder/reports" "$folder/corpus"
status=0
ASAN_OPTIONS=$ASAN_OPTIONS:log_path=\'$folder/reports/report\' LOSSD_SERVER=$folder/bin/lossd-server \
  python -m pytest -q --backends cpu tests/faults tests/e2e/test_protocol.py || status=$?
for report in "$folder"/reports/*; do
  [[ -f $report ]] && cat "$report" >&2 && status=1
done
((status == 0)) || exit "$status"

# An input that fails is saved in $folder, and `lossd-fuzz FILE` runs it again.
exec "$folder/bin/lossd-fuzz" -seed=1 -max_total_time="$seconds" -max_len=1024 -len_control=0 \
  -timeout=120 -verbosity=0 -print_funcs=0 -print_final_stats=1 -artifact_prefix="$folder/" \
  "$folder/corpus"
