#!/bin/sh
# Builds Kubernetes' own test programs from their Go modules into the cache, and prints their folder:
#   build.sh VERSION
# The first build takes about half an hour of processor time. Later calls return at once.
set -eu
version=$1
folder=${TAPWRIGHT_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/tapwright}/conformance/$version
mkdir -p "$folder/module"
cd "$folder/module"
exec 9>lock
flock 9

if [ ! -x ../agnhost ] || [ ! -x ../ginkgo ] || [ ! -x ../e2e.test ]; then
  # The programs are static, so that agnhost runs in any image. Leaving out debug data shortens the build.
  export CGO_ENABLED=0 GOFLAGS="-mod=mod -trimpath -gcflags=all=-dwarf=false" GOWORK=off
  # Go would leave its scratch files in /tmp if it were killed.
  export GOTMPDIR="$folder/scratch"
  rm -rf go.mod go.sum "$GOTMPDIR"
  mkdir "$GOTMPDIR"
  go mod init conformance >&2
  go mod download "k8s.io/kubernetes@$version"
  upstream=$(go list -m -f '{{.GoMod}}' "k8s.io/kubernetes@$version")
  # Kubernetes finds its staging modules in its own tree. Outside it, they are published as v0.X.Y.
  sed -n "s|^[[:space:]]*\(k8s.io/[^ ]*\) => ./staging/.*|replace \1 => \1 v0.${version#v1.}|p" "$upstream" >>go.mod
  go mod edit -require "k8s.io/kubernetes@$version"
  stamp="-s -w -X k8s.io/component-base/version.gitVersion=$version"
  go build -ldflags "$stamp" -o ../agnhost k8s.io/kubernetes/test/images/agnhost
  go build -ldflags "$stamp" -o ../ginkgo github.com/onsi/ginkgo/v2/ginkgo
  go test -c -vet=off -ldflags "$stamp" -o ../e2e.test k8s.io/kubernetes/test/e2e
fi
echo "$folder"
