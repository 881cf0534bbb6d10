#!/bin/sh
# Unpacks the distribution's kernel into the cache (it is never installed), makes an initrd, and prints the folder.
# TAPWRIGHT_KERNEL_DEBS may name a folder with the packages of another kernel.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
folder=${TAPWRIGHT_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/tapwright}/guest
[ -z "${TAPWRIGHT_KERNEL_DEBS:-}" ] || folder=$folder-$(cd "$TAPWRIGHT_KERNEL_DEBS" && cksum ./*.deb | cksum | cut -d ' ' -f 1)
mkdir -p "$folder"
cd "$folder"
exec 9>lock
flock 9

if [ ! -e vmlinuz ]; then
  depends() { apt-cache depends "$@" 2>/dev/null | sed -nE 's/.*Depends: (linux-(image|modules)(-extra)?-[0-9].*)/\1/p'; }
  images=$(depends linux-image-amd64)
  [ -n "$images" ] || images=$(depends linux-image-generic)
  rm -rf root ./*.deb
  if [ -n "${TAPWRIGHT_KERNEL_DEBS:-}" ]; then
    cp "$TAPWRIGHT_KERNEL_DEBS"/*.deb .
  else
    # shellcheck disable=SC2046,SC2086
    apt-get download -qq $images $(depends $images) >&2
  fi
  for package in ./*.deb; do dpkg-deb -x "$package" root; done
  [ -e root/lib ] || ln -s usr/lib root/lib
  depmod -b root "$(ls root/lib/modules)"
  rm ./*.deb
  cp "$(find root -type f -name 'vmlinuz*' | head -n 1)" vmlinuz
fi

if ! cmp -s "$here/guest-init.sh" tree/init || [ ! -e initrd ]; then
  rm -rf tree initrd
  mkdir -p tree/bin tree/modules
  cp "$(command -v busybox)" tree/bin/busybox
  install -m 755 "$here/guest-init.sh" tree/init
  modprobe -d root -S "$(ls root/lib/modules)" --show-depends -a virtio_pci virtio_console 9pnet_virtio 9p overlay |
    awk '$1 == "insmod" && !seen[$2]++ { print ++n + 100, $2 }' |
    while read -r order module; do
      case $module in
        *.zst) zstd -dc "$module" ;;
        *.xz) xz -dc "$module" ;;
        *) cat "$module" ;;
      esac >"tree/modules/$order.ko"
    done
  (cd tree && find . | cpio --quiet -o -H newc) >initrd.new
  mv initrd.new initrd
fi
pwd
