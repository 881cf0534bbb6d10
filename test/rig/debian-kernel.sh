#!/bin/sh
# Downloads the kernel of a release of Debian into the cache, and prints the folder: debian-kernel.sh CODENAME
set -eu
mirror=https://deb.debian.org/debian
folder=${TAPWRIGHT_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/tapwright}/kernel-$1
mkdir -p "$folder"
cd "$folder"

if [ ! -e kernel.deb ]; then
  curl -fsSL "$mirror/dists/$1/main/binary-amd64/Packages.xz" | xz -d >Packages
  field() { sed -n "/^Package: $1\$/,/^\$/s/^$2: \([^ ]*\).*/\1/p" Packages | head -n 1; }
  curl -fsSL -o new "$mirror/$(field "$(field linux-image-amd64 Depends)" Filename)"
  mv new kernel.deb
  rm Packages
fi
pwd
