#!/bin/sh
# Runs a command in a child of each cgroup that keeper.sh made:
#   join-cgroups.sh CHILD COMMAND...
set -eu
child=$1
shift
for group in $CLUSTER_CGROUPS; do
  if [ -e "$group/cgroup.controllers" ]; then
    for controller in $(cat "$group/cgroup.controllers"); do echo "+$controller" >"$group/cgroup.subtree_control"; done
  fi
  mkdir "$group/$child"
  if [ ! -e "$group/cgroup.controllers" ] && [ -e "$group/cpuset.cpus" ]; then
    for file in cpuset.cpus cpuset.mems; do cat "$group/$file" >"$group/$child/$file"; done
  fi
  echo 0 >"$group/$child/cgroup.procs"
done
exec "$@"
