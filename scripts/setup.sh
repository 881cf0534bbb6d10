#!/bin/sh
# Installs what `npm test`, `npm run demo` or `npm run bench` needs, on Debian or Ubuntu: setup.sh test|demo|bench
set -eu
cd "$(dirname "$0")/.."
[ "$(id -u)" = 0 ] || { echo "Run this as root: the labs are network namespaces." >&2; exit 1; }

packages="gcc clang libc6-dev libbpf-dev python3 iproute2 iputils-ping ethtool nftables procps util-linux"
[ "$1" != bench ] || packages="$packages iperf3 containernetworking-plugins"
if [ "$1" = test ]; then
  packages="$packages iptables bpftool traceroute dnsmasq-base iputils-arping bird2 qemu-system-x86 busybox-static cpio kmod xz-utils zstd git"
fi
if [ "$1" != demo ] && command -v vpp >/dev/null; then
  packages="$packages buildah podman runc debootstrap"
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

kubernetes=${TAPWRIGHT_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/tapwright}/kubernetes
if [ "$1" != demo ] && [ ! -x "$kubernetes/bin/kubectl" ] && command -v micromamba >/dev/null; then
  micromamba create -qy -p "$kubernetes" -c conda-forge kubernetes-server kubernetes-client etcd || rm -rf "$kubernetes"
fi
