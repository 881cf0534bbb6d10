#!/bin/sh
set -eu
cd "$(dirname "$0")/.."
rm -rf dist
tsc
chmod +x dist/src/cli/main.js dist/binapi-gen/main.js
mkdir -p dist/native
static() { ${CC:-cc} -std=gnu11 -Os -Wall -Wextra -Werror -static -s -o "dist/native/$1" "$2"; }
static tapwright-cni src/cni/plugin.c
static tapwright-guard src/guard/guard.c
for source in src/ebpf/bpf/datapath.c src/uplink/drivers/xsk.c src/vpp/reassembly/guard.c; do
  ${CLANG:-clang} -target bpf -mcpu=v3 -O2 -g -Wall -Werror -fdebug-prefix-map="$PWD"=. \
    -I"/usr/include/$(${CC:-cc} -print-multiarch)" -c -o "dist/native/$(basename $source .c).o" $source
done
# The reassembly guard is shipped as bare instructions, since a VPP node need not have libbpf.
${OBJCOPY:-objcopy} -I elf64-little -O binary -j tc dist/native/guard.o dist/native/guard.bin
rm dist/native/guard.o
node scripts/schema.js >dist/config.schema.json
