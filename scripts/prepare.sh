#!/bin/sh
# npm runs this when it packs, when it installs from git, and after `npm install` in a checkout. Only the last may do
# without the compilers, which `npm test` and `npm run demo` install.
set -eu
if [ "${INIT_CWD:-}" = "$PWD" ] && { [ "${npm_command:-}" = install ] || [ "${npm_command:-}" = ci ]; }; then
  if ! command -v "${CLANG:-clang}" >/dev/null || ! command -v tsc >/dev/null || [ ! -e /usr/include/bpf/bpf_helpers.h ]; then
    echo "Not built: that needs clang, libbpf-dev and the development dependencies. npm run demo installs them." >&2
    exit 0
  fi
fi
exec sh scripts/build.sh
