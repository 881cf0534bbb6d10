#!/bin/sh
# Builds the container image with buildah: [BASE=image] [VPP=folder] image.sh [NAME [buildah's options]]
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
name=${1:-localhost/tapwright}
[ $# = 0 ] || shift
[ -e "$root/dist/config.schema.json" ] || { echo "Run npm run build first." >&2; exit 1; }
context=$(mktemp -d)
trap 'rm -rf "$context"' EXIT

mkdir "$context/vpp" "$context/package"
[ -z "${VPP:-}" ] || cp -a "$VPP/." "$context/vpp"
cp "$root"/config/container/* "$context"
# What `npm pack` would make, without building again.
cp -a "$root/package.json" "$root/dist" "$root/config" "$root/docs" "$context/package"
tar -czf "$context/tapwright.tgz" -C "$context" package
buildah build ${BASE:+--build-arg "BASE=$BASE"} --tag "$name" "$@" "$context"
