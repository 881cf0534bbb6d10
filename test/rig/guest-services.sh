#!/bin/sh
# Unpacks systemd, udev and NetworkManager into the cache, as a layer for the guest, and prints the folder.
# Installing them would change how this computer itself resolves names and manages its links.
set -eu
folder=${TAPWRIGHT_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/tapwright}/services
mkdir -p "$folder"
cd "$folder"
exec 9>lock
flock 9

if [ ! -e done ]; then
  rm -rf root ./*.deb
  wanted="systemd systemd-resolved udev dbus network-manager"
  # shellcheck disable=SC2046,SC2086
  apt-get download -qq $(apt-get install -s --no-install-recommends $wanted | awk '$1 == "Inst" { print $2 }') systemd >&2
  for package in ./*.deb; do dpkg-deb -x "$package" root; done
  # On the shared root these are links into /usr, which a folder in the layer would hide.
  for top in bin sbin lib; do
    if [ -d "root/$top" ]; then cp -a "root/$top" root/usr/ && rm -r "root/${top:?}"; fi
  done
  rm ./*.deb
  touch done
fi
echo "$folder/root"
