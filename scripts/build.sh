#!/bin/sh
# Builds dist/. With ARCH=x64 or ARCH=arm64, the native programs are for that architecture.
set -eu
cd "$(dirname "$0")/.."
. scripts/compiler.sh
rm -rf dist
tsc
chmod +x dist/src/cli/main.js dist/binapi-gen/main.js
# This one file is all that a laptop needs.
esbuild src/kubectl/main.ts --bundle --platform=node --target=node20 --outfile=dist/kubectl-tapwright.cjs \
  --define:VERSION="$(node -p 'JSON.stringify(require("./package.json").version)')" --define:import.meta.url='""' --log-level=warning
chmod +x dist/kubectl-tapwright.cjs
mkdir -p dist/native
static() { $CC -std=gnu11 -Os -Wall -Wextra -Werror -static -s -o "dist/native/$1" "$2"; }
static tapwright-cni src/cni/plugin.c
static tapwright-guard src/guard/guard.c
$CC -std=gnu11 -Os -Wall -Wextra -Werror -shared -fPIC -s -o dist/native/tapwright-poll-limit.so src/vpp/poll-limit.c
for source in src/ebpf/bpf/datapath.c src/uplink/drivers/xsk.c src/uplink/wire/tunnel-offload.c; do
  # BPF is the same on both architectures, so this machine's headers serve.
  ${CLANG:-clang} -target bpf -mcpu=v3 -O2 -g -Wall -Werror -fdebug-prefix-map="$PWD"=. \
    -I"/usr/include/$(uname -m)-linux-gnu" -c -o "dist/native/$(basename $source .c).o" $source
done
# This one is shipped as bare instructions, since a VPP node need not have libbpf.
${OBJCOPY:-objcopy} -I elf64-little -O binary -j tc dist/native/tunnel-offload.o dist/native/tunnel-offload.bin
rm dist/native/tunnel-offload.o
# The plugin's source is shipped too, so that `tapwright build-plugin` can make it for another VPP.
mkdir -p dist/src/vpp dist/src/flow
cp -r src/vpp/plugin dist/src/vpp
cp -r src/flow/core src/flow/native dist/src/flow
if [ -n "${VPP_PREFIX:-}" ] || { [ -z "${ARCH:-}" ] && command -v vpp >/dev/null; }; then
  sh src/vpp/plugin/build.sh dist/native ${VPP_PREFIX:+"$VPP_PREFIX"}
else
  echo "There is no VPP to build the plugin for. Without it, nodes can use only eBPF." >&2
fi
node scripts/schema.js >dist/config.schema.json
