#!/bin/sh
# Installs what one of the project's commands needs, on Debian or Ubuntu: setup.sh test|cluster|demo|bench|hardware|fuzz
set -eu
cd "$(dirname "$0")/.."
[ "$(id -u)" = 0 ] || { echo "Run this as root: the labs are network namespaces." >&2; exit 1; }
cache=${TAPWRIGHT_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/tapwright}

packages="gcc binutils clang libc6-dev libbpf-dev python3 python3-ply iproute2 iputils-ping ethtool nftables procps util-linux"
case $1 in test | fuzz) packages="$packages libclang-rt-dev clang-tidy" ;; esac
case $1 in demo | fuzz) ;; hardware) packages="$packages iperf3" ;; *) packages="$packages buildah runc debootstrap" ;; esac
# The plugin is built against the headers of the VPP that is installed.
if [ "$(dpkg-query -W -f '${db:Status-Status}' vpp 2>/dev/null)" = installed ]; then packages="$packages vpp-dev libvppinfra-dev"; fi
[ "$1" != bench ] || packages="$packages iperf3 iptables containernetworking-plugins wireguard-go wireguard-tools"
case $1 in test | cluster) packages="$packages iptables dnsmasq-base busybox-static" ;; esac
[ "$1" != test ] || packages="$packages bpftool containernetworking-plugins tcpdump traceroute iputils-arping bird2 iperf3 qemu-system-x86 curl cpio kmod xz-utils zstd git zsh"
if { [ "$1" = test ] || [ "$1" = bench ]; } && command -v vpp >/dev/null; then
  packages="$packages podman"
  # VPP's own Python client is the oracle for the codec, and a peer in the benchmark.
  if ! /usr/bin/python3 -c "import vpp_papi" 2>/dev/null; then
    packages="$packages python3-pip"
    papi=node_modules/.cache/python
  fi
fi

missing=$(for name in $packages; do
  [ "$(dpkg-query -W -f '${db:Status-Status}' "$name" 2>/dev/null)" = installed ] || echo "$name"
done)
if [ -n "$missing" ]; then
  apt-get update -qq
  # shellcheck disable=SC2086
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing
fi

if ! cmp -s package-lock.json node_modules/.installed-lock.json; then
  npm ci --ignore-scripts --include=dev --no-audit --no-fund
  cp package-lock.json node_modules/.installed-lock.json
fi
if [ -n "${papi:-}" ] && [ ! -d "$papi/vpp_papi" ]; then /usr/bin/python3 -m pip install --quiet --target "$papi" vpp-papi; fi

case $1 in demo | hardware | fuzz) exit 0 ;; esac
if [ ! -x "$cache/kubernetes/bin/coredns" ] && command -v micromamba >/dev/null; then
  rm -rf "$cache/kubernetes"
  micromamba create -qy -p "$cache/kubernetes" -c conda-forge kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd coredns ||
    rm -rf "$cache/kubernetes"
fi
if [ "$1" = test ] && [ ! -x "$cache/charts/bin/helm" ] && command -v micromamba >/dev/null; then
  rm -rf "$cache/charts"
  micromamba create -qy -p "$cache/charts" -c conda-forge kubernetes-helm prometheus || rm -rf "$cache/charts"
fi
# Unpacked and not installed: containerd's package would start a service on this computer.
if [ "$1" != bench ] && [ ! -d "$cache/runtime" ]; then
  rm -rf "$cache/runtime.new"
  mkdir -p "$cache/runtime.new"
  cd "$cache/runtime.new"
  apt-get update -qq
  apt-get download -qq -o APT::Sandbox::User=root containerd containernetworking-plugins
  for package in ./*.deb; do dpkg-deb -x "$package" .; done
  rm ./*.deb
  mv "$cache/runtime.new" "$cache/runtime"
fi
