# shellcheck shell=sh
# Sourced by the scripts that compile C. It exports the compiler for ARCH as CC.
case ${ARCH:-} in
  '') CC=${CC:-cc} ;;
  x64 | amd64 | x86_64) CC=${CC:-x86_64-linux-gnu-gcc} ;;
  arm64 | aarch64) CC=${CC:-aarch64-linux-gnu-gcc} ;;
  *) echo "ARCH is $ARCH, and has to be x64 or arm64." >&2 && exit 1 ;;
esac
command -v "$CC" >/dev/null || { echo "The C compiler $CC is not on PATH. Install it first." >&2; exit 1; }
export CC
