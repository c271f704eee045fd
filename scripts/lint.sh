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
# again only if its object file, and so anything that it includes, has changed.
tidy() {
  local source=$1 object=$2
  [[ $object.tidy -nt $object && $object.tidy -nt .clang-tidy ]] && return
  clang-tidy --quiet -p build --extra-arg="-isystem$PWD/.tools/cpp/include" \
    --extra-arg="-idirafter$(g++ -print-file-name=include)" "$source" \
    2> >(grep -v 'warnings\? generated' >&2) && touch "$object.tidy"
}
export -f tidy
python - <<'EOF' | xargs -0 -n 2 -P "$(nproc)" bash -c 'tidy "$@"' _
import json
for entry in json.load(open("build/compile_commands.json")):
    if entry["file"].endswith(".cc") and not entry["file"].endswith(".pb.cc"):
        print(entry["file"], entry["output"], sep="\0", end="\0")
EOF
