#!/usr/bin/env bash
# usage: bundle.sh FOLDER PROGRAM...
# Copies programs into FOLDER/bin, and the libraries they load into FOLDER/lib, so that the folder
# runs anywhere with glibc 2.34 or later. glibc and cuBLAS are left to the machine. libNAME.so
# becomes libNAME.lossd.so, which can share a process with any other copy.
set -euo pipefail
toolchain=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)/.tools/cpp
PATH=$toolchain/bin:$PATH
folder=$1
shift
mkdir -p "$folder/bin" "$folder/lib"
cp "$@" "$folder/bin/"

renames=()
while read -r name path; do
  [[ $path == /* ]] || { echo "bundle.sh: $name is not found" >&2 && exit 1; }
  private=${name/.so/.lossd.so}
  "$(g++ -print-prog-name=strip)" --strip-unneeded -o "$folder/lib/$private" "$path"
  chmod 755 "$folder/lib/$private"
  patchelf --set-soname "$private" "$folder/lib/$private"
  renames+=(--replace-needed "$name" "$private")
done < <(ldd "$@" | sed -En 's/^\s+(\S+) => (.*)/\1 \2/p' | sed 's/ (0x[0-9a-f]*)$//' |
  sort -uk1,1 | grep -Ev '^(/|lib(c|m|dl|rt|pthread|resolv|cublas\w*)\.so)')
"$(g++ -print-prog-name=strip)" --strip-unneeded "$folder"/bin/*
patchelf "${renames[@]}" "$folder"/bin/* "$folder"/lib/*
# Unlike a run path, this kind comes before LD_LIBRARY_PATH, and serves what they load in turn.
patchelf --force-rpath --set-rpath '$ORIGIN/../lib' "$folder"/bin/* "$folder"/lib/*

# OpenSSL reads its configuration, which can name code to load, from the folder that it was installed
# in. After a build by pip that is under /tmp, for anybody to make again.
python3 - "$toolchain" "$folder"/lib/* <<'EOF'
import os, pathlib, sys
for library in map(pathlib.Path, sys.argv[2:]):
    old = new = library.read_bytes()
    for prefix in map(os.fsencode, {sys.argv[1], os.path.realpath(sys.argv[1])}):
        new = new.replace(prefix, b"/nowhere".ljust(len(prefix), b"/"))
    if new != old:
        library.write_bytes(new)
EOF
