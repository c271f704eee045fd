#!/bin/sh
# bin/lossd-server in an archive for CUDA. Without cuBLAS the server could not even say what to do.
server=$(dirname "$(readlink -f "$0")")/../libexec/lossd-server
missing=$(ldd "$server" | sed -n 's/^[[:space:]]*\(libcublas[^ ]*\) => not found/\1/p')
if [ -n "$missing" ]; then
  echo "lossd-server: this build needs $missing. Install the CUDA toolkit, or name the library's" \
    "folder in LD_LIBRARY_PATH (with PyTorch from pip: site-packages/nvidia/cu13/lib)." \
    "Without a GPU, use the archive from \`./run package --cpu\`" >&2
  exit 1
fi
exec "$server" "$@"
