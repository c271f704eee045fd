# Installs the programs that check deploy/ and the images. Sourced after scripts/setup.sh.

# conda-forge's Prometheus lacks promtool. This unpacks the distribution's, and needs no root.
# Newer distributions give it a package of its own, which the pattern matches where it exists.
get_promtool() (
  local folder=$tools/promtool package
  local apt=(apt-get -qq -o Dir::State::lists="$folder/apt" -o Dir::Cache="$folder/apt"
    -o APT::Sandbox::User="$(id -un)")
  say "installing promtool into .tools/promtool"
  rm -rf "$folder"
  mkdir -p "$folder/apt/partial"
  cd "$folder/apt"
  # A source that is down matters only if the download fails too.
  "${apt[@]}" update 2>/dev/null || true
  "${apt[@]}" download prometheus '?exact-name(promtool)'
  for package in *.deb; do dpkg-deb --extract "$package" .; done
  mv usr/bin/promtool "$folder"
  rm -rf "$folder/apt"
)

# For tests/deploy: helm, kubectl, kube-apiserver, etcd, prometheus, promtool and docker-compose.
need_deploy_env() {
  local specs=(kubernetes-helm=4.2 kubernetes-client=1.34 kubernetes-server=1.34 etcd=3.4
    prometheus=2.34 docker-compose=5.5)
  once deploy "${specs[*]}" create_env "$tools/deploy" "${specs[@]}"
  if type -P apt-get >/dev/null; then once promtool "" get_promtool; fi
  PATH=$tools/deploy/bin:$tools/promtool:$PATH
}

# For scripts/check_images.sh.
need_image_env() {
  local specs=(buildah=1.43 netavark=1.17)
  once images "${specs[*]}" create_env "$tools/images" "${specs[@]}"
  PATH=$tools/images/bin:$PATH
}
