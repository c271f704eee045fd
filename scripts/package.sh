#!/usr/bin/env bash
# usage: package.sh BUILD FOLDER [wheel] [sdist] [archive]
# Writes those packages (default: all) into FOLDER, from the lossd-server and the binding that are
# in BUILD. It compiles nothing, and needs the Python that `./run package` puts on the PATH.
set -euo pipefail
build=$(realpath "$1")
mkdir -p "$2"
folder=$(realpath "$2")
shift 2
(($#)) || set -- wheel sdist archive
cd "$(dirname "${BASH_SOURCE[0]}")/.."
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

archive() {
  # CMake writes this file only if it compiles CUDA.
  local compiler=("$build"/CMakeFiles/*/CMakeCUDACompiler.cmake) kind=cpu name
  if [[ -f $compiler ]]; then
    kind=$(sed -En 's/^set\(CMAKE_CUDA_COMPILER_VERSION "([0-9]+).*/cuda\1/p' "$compiler")
  fi
  name=lossd-server-$(<VERSION)-linux-$(uname -m)-$kind
  scripts/bundle.sh "$stage/$name" "$build/bin/lossd-server"
  python scripts/licenses.py "$stage/$name/licenses" "$build" bin/lossd-server
  tar -czf "$folder/$name.tar.gz" -C "$stage" --owner=0 --group=0 --mode=a+rX --sort=name "$name"
  echo "$folder/$name.tar.gz"
}

for package; do
  case $package in
    wheel | sdist)
      LOSSD_BUILD=$build python -m hatchling build --target "$package" --directory "$folder"
      ;;
    archive) archive ;;
    *) echo "package.sh makes wheel, sdist and archive, not \"$package\"" >&2 && exit 2 ;;
  esac
done
