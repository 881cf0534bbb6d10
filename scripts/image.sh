#!/bin/sh
# Builds the container image with buildah: [ARCH=arm64] [BASE=image] [VPP=folder|none] image.sh [NAME [buildah's options]]
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
name=${1:-localhost/tapwright}
[ $# = 0 ] || shift
[ -e "$root/dist/config.schema.json" ] || { echo "Run npm run build first." >&2; exit 1; }
command -v buildah >/dev/null || { echo "buildah is not on PATH. Install it first." >&2; exit 1; }
case ${VPP:-none} in
  none) ;;
  *) [ -x "$VPP/bin/vpp" ] || { echo "VPP=$VPP has no bin/vpp. Give a folder that has, or VPP=none." >&2; exit 1; } ;;
esac
context=$(mktemp -d)
trap 'rm -rf "$context"' EXIT

mkdir "$context/vpp" "$context/package"
case ${VPP:-} in
  '') ;;
  none) set -- --build-arg VPP_VERSION=none "$@" ;;
  *) cp -a "$VPP/." "$context/vpp" ;;
esac
cp "$root"/config/container/* "$context"
# What `npm pack` would make, without building again.
cp -a "$root/package.json" "$root/dist" "$root/config" "$root/docs" "$root/CHANGELOG.md" "$context/package"
if [ "${VPP:-none}" != none ]; then
  if [ -d "$VPP/include" ]; then
    . "$root/scripts/compiler.sh"
    sh "$root/src/vpp/plugin/build.sh" "$context/package/dist/native" "$VPP"
  fi
  [ -e "$context/package/dist/native/tapwright_plugin.so" ] ||
    { echo "VPP=$VPP has no include/ to build the plugin against, and dist/ has no plugin." >&2; exit 1; }
fi
tar -czf "$context/tapwright.tgz" -C "$context" package
case ${ARCH:-} in
  x64 | amd64 | x86_64) set -- --platform linux/amd64 "$@" ;;
  arm64 | aarch64) set -- --platform linux/arm64 "$@" ;;
esac
buildah build ${BASE:+--build-arg "BASE=$BASE"} --tag "$name" "$@" "$context"
