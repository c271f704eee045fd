#!/usr/bin/env bash
# Every linter, on every file of its language. Needs a finished build; `./run lint` arranges that.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
sources() { find bench client/binding client/cpp examples kernels server tests -type f -regextype egrep -regex ".*\.($1)"; }

ruff format --check
ruff check
mypy
buf lint proto
buf breaking proto --against proto/baseline.binpb
# The other way round finds what has been added since, and which the baseline does not yet guard.
buf breaking proto/baseline.binpb --against proto --config proto/buf.yaml >/dev/null ||
  { echo "proto/baseline.binpb lacks part of the protocol: run ./run stubs" >&2 && exit 1; }
buf format --diff --exit-code proto
sources 'cc|h|cu|cuh' | xargs clang-format --dry-run --Werror

# Clang cannot parse this CUDA toolkit, so kernels are left to nvcc's warnings. A file is checked
# again only if its object file, and so anything that it includes, has changed. The flags replace
# the targets' own, which must agree with the precompiled header's.
printf '%s\n' -O3 -fPIC -fopenmp -fvisibility=default -fno-stack-protector \
  "-isystem$PWD/.tools/cpp/include" "-idirafter$(g++ -print-file-name=include)" \
  "--sysroot=$PWD/.tools/cpp/$(uname -m)-conda-linux-gnu/sysroot" >build/tidy.flags
mapfile -t flags <build/tidy.flags
clang++-22 "${flags[@]}" -std=gnu++20 -DNDEBUG -fpch-instantiate-templates -x c++-header \
  cmake/precompiled.h -o build/tidy.pch
tidy() {
  local source=$1 object=$2 command=$3 flags
  [[ $object.tidy -nt $object && $object.tidy -nt .clang-tidy ]] && return
  mapfile -t flags <build/tidy.flags
  [[ $command == *-march=x86-64-v* ]] || flags+=(-include-pch "$PWD/build/tidy.pch")
  clang-tidy --quiet -p build "${flags[@]/#/--extra-arg=}" "$source" \
    2> >(grep -v 'warnings\? generated' >&2) && touch "$object.tidy"
}
export -f tidy
python - <<'EOF' | xargs -0 -n 3 -P "$(nproc)" bash -c 'tidy "$@"' _
import json
for entry in json.load(open("build/compile_commands.json")):
    if entry["file"].endswith(".cc") and not entry["file"].endswith(".pb.cc"):
        print(entry["file"], entry["output"], entry["command"], sep="\0", end="\0")
EOF
