#!/bin/sh
# Builds Multus from its Go module into the cache, and prints the program's path: build-multus.sh VERSION
set -eu
program=gopkg.in/k8snetworkplumbingwg/multus-cni.v4/cmd/multus
folder=${TAPWRIGHT_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/tapwright}/multus-$1
mkdir -p "$folder"
cd "$folder"
if [ ! -x multus ]; then
  rm -f go.mod go.sum
  go mod init build >&2
  go get "$program@$1" >&2
  CGO_ENABLED=0 go build -o multus $program
fi
echo "$folder/multus"
