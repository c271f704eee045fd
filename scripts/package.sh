#!/usr/bin/env bash
# usage: package.sh SERVER FOLDER
# Writes the wheel, the sdist and an archive of that lossd-server into FOLDER. Needs the tools that
# `./run package` puts on the PATH.
set -euo pipefail
server=$(realpath "$1")
mkdir -p "$2"
folder=$(realpath "$2")
cd "$(dirname "${BASH_SOURCE[0]}")/.."
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

cuda=$(patchelf --print-needed "$server" | sed -n 's/^libcublasLt\.so\./cuda/p')
name=lossd-server-$(<VERSION)-linux-$(uname -m)-${cuda:-cpu}
scripts/bundle.sh "$stage/$name" "$server"
if [[ $cuda ]]; then
  mv "$stage/$name/bin" "$stage/$name/libexec"
  install -D scripts/launcher.sh "$stage/$name/bin/lossd-server"
fi
tar -czf "$folder/$name.tar.gz" -C "$stage" --owner=0 --group=0 --mode=a+rX --sort=name "$name"
echo "$folder/$name.tar.gz"
python -m hatchling build --directory "$folder" 2>&1 | grep -v '^$'
