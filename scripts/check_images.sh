#!/usr/bin/env bash
# usage: check_images.sh [cpu] [cuda] [teacher]
# Builds those images (default: all) from the Dockerfile of the last commit, and runs them. It needs
# root and debootstrap, but no container engine and no image registry: the bases are made here.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source scripts/setup.sh
source scripts/deploy_tools.sh

(($#)) || set -- cpu cuda teacher
for image; do
  [[ $image =~ ^(cpu|cuda|teacher)$ ]] || die "the images are cpu, cuda and teacher, not \"$image\""
done
((EUID == 0)) || die "building images without a container engine needs root"
type -P debootstrap >/dev/null || die "install debootstrap, which makes the base image"
type -P ip >/dev/null || die "install iproute2, which gives the images a network of their own"
need_python_env
need_image_env

# buildah keeps cache mounts under TMPDIR, so a second run compiles only what has changed.
export TMPDIR=$tools/images-cache
mkdir -p "$TMPDIR"
work=$(mktemp -d)
export CONTAINERS_CONF=$work/containers.conf CONTAINERS_STORAGE_CONF=$work/storage.conf
export CONTAINERS_REGISTRIES_CONF=/dev/null BUILDAH_ISOLATION=chroot
cat >"$CONTAINERS_CONF" <<END
[containers]
default_ulimits = ["nproc=4096:4096", "nofile=4096:4096"]
[engine]
helper_binaries_dir = ["$tools/images/lib/podman"]
END
cat >"$CONTAINERS_STORAGE_CONF" <<END
[storage]
driver = "overlay"
graphroot = "$work/images"
runroot = "$work/run"
END
echo '{"default": [{"type": "insecureAcceptAnything"}]}' >"$work/policy.json"
policy=(--signature-policy "$work/policy.json")
trap 'buildah rm --all >/dev/null; rm -rf --one-file-system "$work"' EXIT

from() { buildah from "${policy[@]}" --pull=never --quiet "$1"; }
commit() { buildah commit "${policy[@]}" --rm --quiet "$1" "$2" >/dev/null; }

# Debian, trusting the certificates that this machine trusts.
make_plain_base() {
  local container bundle=/etc/ssl/builder.crt
  container=$(from scratch)
  debootstrap --variant=minbase bookworm "$work/debian" >"$work/debootstrap.log" ||
    die "debootstrap failed: $(tail -n 3 "$work/debootstrap.log")"
  install -D -m 644 /etc/ssl/certs/ca-certificates.crt "$work/debian$bundle"
  cp -a "$work/debian/." "$(buildah mount "$container")"
  buildah config --env PATH=/usr/sbin:/usr/bin --env SSL_CERT_FILE=$bundle --env PIP_CERT=$bundle \
    --env MAMBA_SSL_VERIFY=$bundle "$container"
  commit "$container" plain
}

# make_cuda_base NAME PATH...: adds those parts of this machine's toolkit, where NVIDIA has them.
make_cuda_base() {
  local name=$1 container root
  shift
  container=$(from plain)
  root=$(buildah mount "$container")
  mkdir "$root/usr/local/cuda"
  (cd "$toolkit" && cp -a --parents "$@" "$root/usr/local/cuda")
  echo /usr/local/cuda/lib64 >"$root/etc/ld.so.conf.d/cuda.conf"
  ldconfig -r "$root"
  commit "$container" "$name"
}

# build_image NAME OPTION...
build_image() {
  local name=$1
  shift
  say "building the $name image"
  buildah build "${policy[@]}" --pull=never --network host --tag "$name" "$@" "$work/source" >&2
  say "the $name image is $(buildah images --format '{{.Size}}' "$name")"
}

# Runs tests/deploy/in_image.py on a network of its own, where the image's own addresses are safe.
check() {
  unshare --net bash -c 'ip link set lo up && exec "$@"' _ \
    python -m pytest -q --basetemp "$work/pytest" tests/deploy/in_image.py -k "$1_image"
}

mkdir "$work/source"
git archive HEAD | tar -x -C "$work/source"
say "making the base image"
make_plain_base

for image; do
  case $image in
    cpu)
      build_image cpu --build-arg BUILD_IMAGE=plain --build-arg RUNTIME_IMAGE=plain
      ;;
    cuda)
      find_nvcc >/dev/null || die "the cuda image's base is made of a CUDA toolkit; there is none"
      toolkit=$(dirname "$(dirname "$(realpath "$(find_nvcc)")")")
      mapfile -t cublas < <(cd "$toolkit" && printf '%s\n' lib64/libcublasLt.so.*)
      make_cuda_base cuda-devel .
      make_cuda_base cuda-runtime "${cublas[@]}"
      build_image cuda --build-arg BUILD_IMAGE=cuda-devel --build-arg RUNTIME_IMAGE=cuda-runtime
      ;;
    teacher)
      [[ -v LOSSD_SERVER ]] || build_with_binding build lossd-server  # For the worker to serve.
      export LOSSD_SERVER=${LOSSD_SERVER-$PWD/build/bin/lossd-server}
      container=$(from plain)
      buildah run --network host "$container" -- sh -c \
        'apt-get update && apt-get install -y --no-install-recommends python3-venv' >/dev/null
      commit "$container" python
      build_image teacher --target teacher --build-arg PYTHON_IMAGE=python
      ;;
  esac
  LOSSD_CONTAINER=$(from "$image") check "$image"
done
