#!/usr/bin/env bash
# usage: stage_wheel.sh BUILD FOLDER
# Lays out the binding, the server and their libraries in FOLDER, as in site-packages/lossd.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
PATH=$root/.tools/cpp/bin:$PATH
native=$2/_native binding=$2/_core.abi3.so
"$root/scripts/bundle.sh" "$native" "$1/bin/lossd-server" "$1/python/_core.abi3.so"
mv "$native/bin/_core.abi3.so" "$binding"

# The loader binds a symbol to the first of that name in the process, whatever its library is
# called, so each of ours gets a name that no other copy has. So do the weak references to C++
# functions that nothing here defines. The run time and OpenMP are shared, and keep their names, as
# do symbol versions (A). No library looks up its own symbols with dlsym.
symbols() {
  "$(g++ -print-prog-name=nm)" --dynamic --portability "$@" |
    awk 'NF > 1 && ($2 !~ /[AUvw]/ || $2 ~ /[vw]/ && $1 ~ /^_Z[^@]*$/) {
      sub(/@.*/, "", $1); print $1 }' | sort -u
}
shared=("$native"/lib/lib{stdc++,gcc_s,gomp}.*)
names=$native/renames
comm -23 <(symbols "$native"/lib/*) <(symbols "${shared[@]}") | sed 's/.*/& &.lossd/' >"$names"
patchelf --rename-dynamic-symbols "$names" "$binding" "$native"/{bin,lib}/*
rm "$names"

# A process needs one C++ run time, since exceptions cross into nanobind-backend, and one pool of
# OpenMP threads. So the binding loads the process's own libraries first, and our copies supply only
# the symbols that those lack. A machine may have no libgomp, so that comes through an empty library
# whose "auxiliary" it is: the loader takes it if it is there.
optional=libgomp-if-present.lossd.so
g++ -shared -nostdlib -xc /dev/null -Wl,--auxiliary=libgomp.so.1,-soname,$optional \
  -o "$native/lib/$optional"
patchelf --add-needed libstdc++.so.6 --add-needed libgcc_s.so.1 --add-needed $optional "$binding"

# PyTorch's wheels bring cuBLAS and libgomp, which must be found before it is imported too.
search() { patchelf --force-rpath --set-rpath "$2" "$1"; }
search "$native/lib/$optional" '$ORIGIN/../../../torch/lib'
search "$native/bin/lossd-server" '$ORIGIN/../lib:$ORIGIN/../../../nvidia/cu13/lib'
search "$binding" '$ORIGIN/_native/lib:$ORIGIN/../nvidia/cu13/lib'
