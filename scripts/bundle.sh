#!/usr/bin/env bash
# usage: bundle.sh FOLDER PROGRAM...
# Copies programs into FOLDER/bin, and the libraries they load into FOLDER/lib, so that the folder
# runs anywhere with glibc 2.34 or later. glibc and cuBLAS are left to the machine.
set -euo pipefail
folder=$1
shift
mkdir -p "$folder/bin" "$folder/lib"
cp "$@" "$folder/bin/"
ldd "$@" | awk '$2 == "=>" && $3 ~ /^\// { print $3 }' | sort -u |
  grep -Ev '/lib(c|m|dl|rt|pthread|resolv|cublas.*)\.so' |
  while read -r library; do cp -L "$library" "$folder/lib/"; done
chmod u+w "$folder"/lib/*
strip --strip-unneeded "$folder"/bin/* "$folder"/lib/*
# Unlike a run path, this kind comes before LD_LIBRARY_PATH, which may hold an older libstdc++.
patchelf --force-rpath --set-rpath '$ORIGIN/../lib' "$folder"/bin/* "$folder"/lib/*
