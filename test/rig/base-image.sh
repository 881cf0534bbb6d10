#!/bin/sh
# Makes a base image's files in the cache, and prints the archive: Debian, with this computer's Node and its trust.
set -eu
folder=${TAPWRIGHT_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/tapwright}/base
mkdir -p "$folder"
cd "$folder"
exec 9>lock
flock 9

if [ ! -e base.tar ]; then
  rm -rf root
  # In a mount namespace, so that no mount of debootstrap's outlives it.
  # shellcheck disable=SC2016
  unshare --mount sh -c '. /etc/os-release; debootstrap --variant=minbase --include=ca-certificates,libstdc++6 "$VERSION_CODENAME" root' >&2
  cp "$(command -v node)" root/usr/local/bin/node
  cp -a "$(dirname "$(readlink -f "$(command -v npm)")")/.." root/usr/local/lib/npm
  ln -s ../lib/npm/bin/npm-cli.js root/usr/local/bin/npm
  cp /etc/ssl/certs/ca-certificates.crt root/etc/trusted.crt
  mkdir -p root/usr/local/etc
  printf 'registry=%s\ncafile=/etc/trusted.crt\n' "$(npm config get registry)" >root/usr/local/etc/npmrc
  rm -rf root/var/cache/apt/archives/*.deb
  tar -cf base.new -C root .
  mv base.new base.tar
  rm -rf root
fi
echo "$folder/base.tar"
